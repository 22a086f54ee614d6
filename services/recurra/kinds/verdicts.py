"""The class of a whole input."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recurra.kinds.base import ResultKind
from recurra.kinds.objects import JsonObject
from recurra.kinds.tokens import Token, token_objects


class Verdict(NamedTuple):
    """The class of an input: on a stream, of all that came between two flushes."""

    label: str
    score: float  # its probability
    start: int
    end: int
    probabilities: Mapping[str, float]  # of every class
    nodes: tuple[Token, ...] = ()  # of a tree, each before its children; only a leaf has text


class _VerdictKind(ResultKind[Verdict]):
    def score(self, items: Sequence[Verdict]) -> float:
        return items[-1].score

    def as_object(self, items: Sequence[Verdict], labels: Sequence[str]) -> JsonObject:
        if not items:
            return {"label": None, "score": None, "probabilities": {}}
        verdict = items[-1]
        return {
            "label": verdict.label,
            "score": round(verdict.score, 4),
            "probabilities": {label: round(p, 4) for label, p in verdict.probabilities.items()},
            **({"tokens": token_objects(verdict.nodes)} if verdict.nodes else {}),
        }

    def as_text(self, items: Sequence[Verdict]) -> str:
        return items[-1].label if items else ""

    def as_lines(self, finals: Sequence[Verdict]) -> str:
        return "".join([f"{verdict.label}\t{verdict.score:.4f}\n" for verdict in finals])


VERDICTS = _VerdictKind("verdicts", Verdict)
