"""The results of a batch of streams, stored by column."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise, repeat
from operator import getitem
from typing import Any, NamedTuple

from recurra.kinds.base import RESULT_KIND_OF
from recurra.kinds.tokens import Token


class Columns(NamedTuple):
    """The result items of many streams, end to end, as one list for each field of the item type."""

    counts: list[int]  # how many items each stream has
    fields: Sequence[Sequence[Any]]
    kind: type[tuple[Any, ...]] = Token  # the item type of a result kind

    @classmethod
    def of(cls, kind: Any, rows: Sequence[Sequence[Any]]) -> "Columns":
        """Build columns from each stream's list of items, which are of the type `kind`."""
        fields: list[Any] = list(zip(*chain.from_iterable(rows), strict=True))
        return cls(list(map(len, rows)), fields or [()] * len(kind._fields), kind)

    def split(self, sizes: Sequence[int]) -> list["Columns"]:
        """Return the columns of consecutive groups of streams, with `sizes` streams in each."""
        if len(sizes) == 1:
            return [self]
        # With a call for each stream there are hundreds of groups, so no Python runs for each.
        streams, items = [0, *accumulate(sizes)], [0, *accumulate(self.counts)]
        edges = list(map(items.__getitem__, streams))
        parts = list(map(slice, edges, edges[1:]))
        counts = map(getitem, repeat(self.counts), map(slice, streams, streams[1:]))
        fields = zip(*[map(getitem, repeat(column), parts) for column in self.fields], strict=True)
        return make_all(Columns, zip(counts, fields, repeat(self.kind)))

    def sizes(self) -> list[int]:
        """Return the `output_size` of each stream's items."""
        kind = RESULT_KIND_OF[self.kind]
        return list(map(kind.output_size, self.rows())) if kind.streams_in_parts else self.counts

    def rows(self) -> list[list[Any]]:
        """Return each stream's list of items."""
        items = make_all(self.kind, zip(*self.fields, strict=True))
        return [items[a:b] for a, b in pairwise([0, *accumulate(self.counts)])]


def make_all(item_type: type[tuple[Any, ...]], values: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Make a named tuple of each plain tuple."""
    # This skips the named tuple's constructor, which is a Python call: 78 ns a token, not 153.
    return list(map(tuple.__new__, repeat(item_type), values))


def output_size(finals: Sequence[Any]) -> int:
    """Count finals of any kind as a resumed stream does. See `ResultKind.output_size`."""
    return RESULT_KIND_OF[type(finals[0])].output_size(finals) if finals else 0
