"""Converts text to SentencePiece subword ids and back, for training and serving alike.

A character that training never saw is spelled in bytes, so nothing is ever unknown.
"""

import codecs
import io
from collections.abc import Iterable, Sequence
from typing import Self

import sentencepiece

from recurra.core.errors import BadInput

UNKNOWN, END = 0, 1  # END is also the decoder's first input
TARGET_FILE = "target.spm"  # the vocabulary that a decoder writes
_SPACE = "▁"


class Vocabulary:
    """A SentencePiece model. `token_bytes` holds the UTF-8 that each id adds to decoded text."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=data)
        self.size: int = model.get_piece_size()
        self.subwords: list[str] = model.id_to_piece(list(range(self.size)))
        self.token_bytes = [
            bytes.fromhex(subword[3:5])
            if model.is_byte(i)
            else subword.replace(_SPACE, " ").encode()
            for i, subword in enumerate(self.subwords)
        ]
        self.token_bytes[UNKNOWN] = self.token_bytes[END] = b""
        self.uses_spaces: bool = model.encode("a", out_type=str)[0].startswith(_SPACE)
        """Whether the language puts spaces between words, and so between sentences."""

    @classmethod
    def fit(
        cls,
        lines: Sequence[str],
        size: int,
        *,
        normalise: bool,
        characters: bool = False,
        exact: bool = False,
    ) -> Self:
        """Train a BPE vocabulary of about `size` subwords, or one of single `characters`.

        NFKC normalisation loses full-width punctuation, so use `normalise` only for a model's
        input. An `exact` vocabulary neither adds nor drops a space.
        """
        data = io.BytesIO()
        # Every character needs an id, beside the bytes, and some scripts have thousands.
        needed = 300 + len(set("".join(lines)))
        size = size if needed <= size else needed * 5 // 4
        sample = "".join(lines[:: 1 + len(lines) // 1000])
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(lines[:: 1 + len(lines) // 1_000_000]),
                model_writer=data,
                model_type="char" if characters else "bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=0.9999,
                byte_fallback=True,
                split_digits=True,
                add_dummy_prefix=not exact and sample.count(" ") > len(sample) / 30,
                remove_extra_whitespaces=not exact,
                max_sentence_length=8192,
                normalization_rule_name="nmt_nfkc" if normalise else "identity",
                unk_id=UNKNOWN,
                eos_id=END,
                bos_id=-1,
                minloglevel=2,
            )
        except RuntimeError as error:
            cause = str(error).rpartition("] ")[2]
            message = f"no vocabulary of {size} subwords fits the training text: {cause}"
            raise BadInput(message) from error
        return cls(data.getvalue())

    def encode(self, text: str) -> list[int]:
        """Return the subword ids of `text`."""
        ids: list[int] = self._model.encode(text)
        return ids

    def words(self) -> dict[str, int]:
        """Return the ids of the subwords that may be whole words, by their text."""
        mark = _SPACE if any(len(p) > 1 and p[0] == _SPACE for p in self.subwords) else ""
        return {p[len(mark) :]: i for i, p in enumerate(self.subwords) if p.startswith(mark)}

    def starts_word(self, subword: int) -> bool:
        """Return whether a subword begins with a space."""
        return self.subwords[subword].startswith(_SPACE)

    def decode(self, ids: Iterable[int], *, complete: bool = True) -> str:
        """Return the text of `ids` as one line with single spaces.

        Unless `complete`, a last unfinished character is left out, so that the result is a prefix
        of what any longer sequence decodes to.
        """
        data = b"".join(map(self.token_bytes.__getitem__, ids))
        text, _ = codecs.utf_8_decode(data, "replace", complete)
        return " ".join(text.split())
