"""The results of many streams, a list for each field."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple

from recurra.kinds.passages import Passage
from recurra.kinds.tokens import Token


class Columns(NamedTuple):
    """The items of many streams: how many each has, and a list for each field of `kind`."""

    counts: list[int]
    fields: Sequence[Sequence[Any]]
    kind: type[tuple[Any, ...]] = Token

    @classmethod
    def of(cls, kind: Any, rows: Sequence[Sequence[Any]]) -> "Columns":
        fields: list[Any] = list(zip(*chain.from_iterable(rows), strict=True))
        return cls(list(map(len, rows)), fields or [()] * len(kind._fields), kind)

    def split(self, sizes: Sequence[int]) -> Iterator["Columns"]:
        """The columns of consecutive groups of streams, `sizes` streams in each."""
        if len(sizes) == 1:
            yield self
            return
        edges = [0, *accumulate(self.counts)]
        for first, last in pairwise([0, *accumulate(sizes)]):
            part = slice(edges[first], edges[last])
            yield Columns(
                self.counts[first:last], [column[part] for column in self.fields], self.kind
            )

    def sizes(self) -> list[int]:
        """The `output_size` of each stream's items."""
        return list(map(output_size, self.rows())) if self.kind is Passage else self.counts

    def rows(self) -> list[list[Any]]:
        """Each stream's items."""
        items = make_all(self.kind, zip(*self.fields, strict=True))
        return [items[a:b] for a, b in pairwise([0, *accumulate(self.counts)])]


def make_all(kind: type[tuple[Any, ...]], values: Iterable[tuple[Any, ...]]) -> list[Any]:
    # kind(*value) would cost a Python call an item.
    return list(map(tuple.__new__, repeat(kind), values))


def output_size(finals: Sequence[Any]) -> int:
    """How a resumed stream counts what it has delivered. A translation may come in other stretches
    the second time, so it counts code points, and 1 for the end of each sentence."""
    if finals and type(finals[0]) is Passage:
        return sum([len(passage.text) + passage.done for passage in finals])
    return len(finals)
