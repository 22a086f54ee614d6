"""Between results and protobuf messages, in both directions."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any

from recurra.kinds.columns import Columns, make_all
from recurra.kinds.passages import Alternative, Passage
from recurra.kinds.results import Result
from recurra.kinds.tensors import Tensors
from recurra.kinds.tokens import Token, spans_in
from recurra.kinds.utterances import Utterance, Word
from recurra.kinds.verdicts import Verdict
from recurra.v1 import inference_pb2 as pb
from recurra.wire.tensors import (
    read_answers,
    read_tensor_columns,
    write_answers,
    write_tensor_columns,
)

_token_fields = attrgetter(*Token._fields)
_word_fields = attrgetter(*Word._fields)
_passage_scalars = attrgetter(*Passage._fields[:-2])
_verdict_scalars = attrgetter(*Verdict._fields[:-2])
_utterance_scalars = attrgetter(*Utterance._fields[:-2])


def write_tokens(tokens: Iterable[tuple[Any, ...]], field: Any) -> None:
    add = field.add
    for text, start, end, label, score, boundary in tokens:
        add(text=text, start=start, end=end, label=label, score=score, boundary=boundary)


def read_tokens(field: Iterable[pb.Token]) -> list[Token]:
    return make_all(Token, map(_token_fields, field))


def write_passages(passages: Iterable[tuple[Any, ...]], field: Any) -> None:
    for text, start, end, boundary, done, score, cut_short, alternatives, tokens in passages:
        message = field.add(text=text, start=start, end=end, boundary=boundary)
        if done:
            message.done, message.score, message.cut_short = done, score, cut_short
            _write_alternatives(alternatives, message)
            write_tokens(tokens, message.tokens)


def read_passages(field: Iterable[pb.Passage]) -> list[Passage]:
    def more(one: pb.Passage) -> tuple[Any, Any]:
        return (_read_alternatives(one), tuple(read_tokens(one.tokens))) if one.done else ((), ())

    return make_all(Passage, [_passage_scalars(one) + more(one) for one in field])


def write_spans(tokens: Sequence[Token], field: Any) -> int:
    """Those that `tokens` mark. Gives their number."""
    spans = spans_in(tokens)
    for span in spans:
        field.add(**span._asdict())
    return len(spans)


def write_verdict(verdict: tuple[Any, ...], message: pb.Verdict) -> None:
    message.label, message.score, message.start, message.end, probabilities, nodes = verdict
    message.probabilities.update(probabilities)
    if nodes:
        _write_columns(Columns.of(Token, [nodes]), message.nodes)


def read_verdicts(field: Iterable[pb.Verdict]) -> list[Verdict]:
    def more(one: pb.Verdict) -> tuple[Any, Any]:
        # A map comes in any order, and a model's classes are sorted.
        nodes = _read_columns(one.nodes).rows()[0] if one.HasField("nodes") else ()
        return dict(sorted(one.probabilities.items())), tuple(nodes)

    return make_all(Verdict, [_verdict_scalars(one) + more(one) for one in field])


def write_utterances(utterances: Iterable[tuple[Any, ...]], field: Any) -> None:
    for *scalars, words, alternatives in utterances:
        message = field.add(**dict(zip(Utterance._fields, scalars, strict=False)))
        for text, start_s, end_s, confidence in words:
            message.words.add(text=text, start_s=start_s, end_s=end_s, confidence=confidence)
        _write_alternatives(alternatives, message)


def read_utterances(field: Iterable[pb.Utterance]) -> list[Utterance]:
    def read(one: pb.Utterance) -> Utterance:
        words = tuple(make_all(Word, map(_word_fields, one.words)))
        return Utterance._make((*_utterance_scalars(one), words, _read_alternatives(one)))

    return list(map(read, field))


def _write_alternatives(alternatives: Iterable[Alternative], message: Any) -> None:
    for text, score in alternatives:
        message.alternatives.add(text=text, score=score)


def _read_alternatives(message: pb.Passage | pb.Utterance) -> tuple[Alternative, ...]:
    return tuple(Alternative(one.text, one.score) for one in message.alternatives)


def write_result(result: Result, message: pb.Result, spans: bool) -> None:
    if result.tokens:
        write_tokens(result.tokens, message.tokens)
        if spans:
            write_spans(result.tokens, message.spans)
    elif result.tensors:
        write_answers(result.tensors, message.tensors)
    elif result.verdicts:
        write_verdict(result.verdicts[0], message.verdicts.add())
    else:
        write_passages(result.passages, message.passages)
        write_utterances(result.utterances, message.utterances)


def read_result(message: pb.Result) -> Result:
    return Result.of(
        read_tokens(message.tokens)
        or read_passages(message.passages)
        or read_utterances(message.utterances)
        or read_verdicts(message.verdicts)
        or read_answers(message.tensors)
    )


def write_finals(final: Columns, response: pb.MultiplexResponse, spans: bool) -> None:
    if final.kind is Token:
        _write_columns(final, response.final)
        if spans:
            found = response.spans
            found.counts.extend([write_spans(tokens, found.spans) for tokens in final.rows()])
    elif final.kind is Tensors:
        response.tensors.counts.extend(final.counts)
        write_tensor_columns(list(zip(*final.fields, strict=True)), response.tensors)
    elif final.kind is Verdict:
        _write_verdicts(final, response.verdicts)
    elif final.kind is Passage:
        response.passages.counts.extend(final.counts)
        write_passages(zip(*final.fields, strict=True), response.passages.passages)
    else:
        response.utterances.counts.extend(final.counts)
        write_utterances(zip(*final.fields, strict=True), response.utterances.utterances)


def read_finals(response: pb.MultiplexResponse) -> list[list[Any]]:
    if response.HasField("passages"):
        return _dealt(read_passages(response.passages.passages), response.passages.counts)
    if response.HasField("utterances"):
        return _dealt(read_utterances(response.utterances.utterances), response.utterances.counts)
    if response.HasField("tensors"):
        return _dealt(read_tensor_columns(response.tensors), response.tensors.counts)
    if response.HasField("verdicts"):
        return _read_verdicts(response.verdicts)
    return _read_columns(response.final).rows()


def write_guesses(guesses: Columns, response: pb.MultiplexResponse) -> None:
    if guesses.kind is Token:
        _write_columns(guesses, response.provisional)
    elif guesses.kind is Verdict:
        _write_verdicts(guesses, response.running)
    else:
        texts = iter(guesses.fields[0])
        response.interim.extend([next(texts) if count else "" for count in guesses.counts])


def read_guesses(response: pb.MultiplexResponse) -> list[list[Any]] | None:
    if response.interim:
        return [[Utterance(text)] if text else [] for text in response.interim]
    if response.HasField("running"):
        return _read_verdicts(response.running)
    return _read_columns(response.provisional).rows() if response.HasField("provisional") else None


def _dealt(items: list[Any], counts: Iterable[int]) -> list[list[Any]]:
    source = iter(items)
    return [list(islice(source, count)) if count else [] for count in counts]


def _write_columns(columns: Columns, message: pb.TokenColumns) -> None:
    message.counts.extend(columns.counts)
    for field, values in zip(_token_fields(message), columns.fields, strict=True):
        field.extend(values)


def _read_columns(message: pb.TokenColumns) -> Columns:
    # Slicing a repeated field is the fastest way to make it a list.
    return Columns(message.counts[:], [field[:] for field in _token_fields(message)])


def _write_verdicts(columns: Columns, message: pb.VerdictColumns) -> None:
    message.counts.extend(columns.counts)
    for field, values in zip(_verdict_scalars(message), columns.fields, strict=False):
        field.extend(values)
    if any(columns.fields[-1]):
        _write_columns(Columns.of(Token, columns.fields[-1]), message.nodes)
    if shares := columns.fields[-2]:
        message.classes.extend(shares[0])
        message.probabilities.extend(list(chain.from_iterable(map(dict.values, shares))))


def _read_verdicts(message: pb.VerdictColumns) -> list[list[Any]]:
    fields = [field[:] for field in _verdict_scalars(message)]
    classes, values = message.classes[:], iter(message.probabilities[:])
    shares = [dict(zip(classes, values, strict=False)) for _ in fields[0]]
    nodes = list(map(tuple, _read_columns(message.nodes).rows())) or [()] * len(shares)
    return Columns(message.counts[:], [*fields, shares, nodes], Verdict).rows()
