"""Decoding entities from BIO labels (`B-PER I-PER O`), and from BIOES and its variants."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

OUTSIDE = "O"
_LABEL = re.compile(r"([BIESLUM])-(.*)|([BI])")
_ROLES = {"L": "E", "U": "S", "M": "I"}  # BILOU's and BMES's names for BIOES's


class Entity(NamedTuple):
    """A run of words that their labels mark as one entity."""

    first: int
    last: int  # the index after its last word
    label: str


@lru_cache(4096)
def parse(label: str) -> tuple[str, str] | None:
    """Split a label into its prefix (B, I, E or S) and type, or return None if it has no prefix."""
    match = _LABEL.fullmatch(label)
    return match and (_ROLES.get(label[0], label[0]), match[2] or "")


def find_entities(labels: Sequence[str]) -> list[Entity]:
    """Find entities as CoNLL's scorer does: a label that cannot continue an entity starts one."""
    found: list[Entity] = []
    open_until = -1
    for at, label in enumerate(labels):
        if label != OUTSIDE and (parts := parse(label)):
            role, kind = parts
            if at == open_until and role in "IE" and found[-1].label == kind:
                found[-1] = Entity(found[-1].first, at + 1, kind)
            else:
                found.append(Entity(at, at + 1, kind))
            open_until = at + 1 if role in "BI" else -1
    return found
