"""Printing results."""

import sys
from collections.abc import Iterable

from recurra.kinds.passages import Passage
from recurra.kinds.tokens import Boundary


def warn_of_cuts(passages: Iterable[Passage], where: str) -> None:
    """Plain output has no room for these flags, so they go to standard error."""
    for passage in passages:
        if passage.cut_short:
            print(
                f"warning: {where}: the output reached its limit and is cut short", file=sys.stderr
            )
        if passage.boundary == Boundary.FORCED and not passage.tokens:
            print(f"warning: {where}: a long sentence was translated in parts", file=sys.stderr)
