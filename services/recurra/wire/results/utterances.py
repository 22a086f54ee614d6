"""Transcribed speech in protobuf. A partial result travels as its text alone."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from recurra.kinds.columns import Columns, make_all
from recurra.kinds.utterances import UTTERANCES, Utterance, Word
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results.base import ResultCodec, Rows
from recurra.wire.results.passages import read_alternatives, write_alternatives

_word_fields = attrgetter(*Word._fields)
_scalars = attrgetter("text", "start_s", "end_s", "confidence", "forced")


class _UtteranceCodec(ResultCodec):
    def write(self, items: Iterable[Utterance], field: Any) -> None:
        for *scalars, words, alternatives in items:
            message = field.add(**dict(zip(Utterance._fields, scalars, strict=False)))
            for text, start_s, end_s, confidence in words:
                message.words.add(text=text, start_s=start_s, end_s=end_s, confidence=confidence)
            write_alternatives(alternatives, message)

    def read(self, field: Iterable[pb.Utterance]) -> list[Utterance]:
        def read_one(one: pb.Utterance) -> Utterance:
            words = tuple(make_all(Word, map(_word_fields, one.words)))
            return Utterance._make((*_scalars(one), words, read_alternatives(one)))

        return list(map(read_one, field))

    def write_partials(self, partials: Columns, response: pb.MultiplexResponse) -> None:
        response.interim.extend(_texts(partials))

    def read_partials(self, response: pb.MultiplexResponse) -> Rows | None:
        return [[Utterance(text)] if text else [] for text in response.interim] or None

    def write_stream_partial(self, partial: Columns, response: pb.StreamSpeechResponse) -> None:
        (response.interim,) = _texts(partial)


def _texts(partials: Columns) -> list[str]:
    """Return the text of each stream's one partial utterance, or "" where it has none."""
    texts = iter(partials.fields[Utterance._fields.index("text")])
    return [next(texts) if count else "" for count in partials.counts]


CODEC = _UtteranceCodec(UTTERANCES, {pb.StreamSpeechResponse: "final"})
