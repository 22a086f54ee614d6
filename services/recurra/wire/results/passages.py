"""Written text in protobuf."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from recurra.kinds.columns import make_all
from recurra.kinds.passages import PASSAGES, Alternative, Passage
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results import tokens
from recurra.wire.results.base import ResultCodec

_scalars = attrgetter("text", "start", "end", "boundary", "done", "score", "cut_short")


class _PassageCodec(ResultCodec):
    def write(self, items: Iterable[Passage], field: Any) -> None:
        for text, start, end, boundary, done, score, cut_short, alternatives, scored in items:
            message = field.add(text=text, start=start, end=end, boundary=boundary)
            if done:
                message.done, message.score, message.cut_short = done, score, cut_short
                write_alternatives(alternatives, message)
                tokens.CODEC.write(scored, message.tokens)

    def read(self, field: Iterable[pb.Passage]) -> list[Passage]:
        def lists(one: pb.Passage) -> tuple[Any, Any]:
            return read_alternatives(one), tuple(tokens.CODEC.read(one.tokens))

        values = [_scalars(one) + (lists(one) if one.done else ((), ())) for one in field]
        return make_all(Passage, values)


def write_alternatives(entries: Iterable[Alternative], message: pb.Passage | pb.Utterance) -> None:
    """Write an n-best list."""
    for text, score in entries:
        message.alternatives.add(text=text, score=score)


def read_alternatives(message: pb.Passage | pb.Utterance) -> tuple[Alternative, ...]:
    """Read an n-best list."""
    return tuple(Alternative(one.text, one.score) for one in message.alternatives)


CODEC = _PassageCodec(PASSAGES, {pb.StreamTextResponse: "passages"})
