"""Text input: raw text or pre-tokenised words."""

from recurra.kinds.base import InputKind

TEXT = InputKind("text")
DOCUMENT = InputKind("document")
