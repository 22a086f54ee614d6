"""Results as JSON objects and as plain text."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from recurra.kinds.entities import OUTSIDE
from recurra.kinds.passages import Passage
from recurra.kinds.results import Result
from recurra.kinds.tensors import Tensors
from recurra.kinds.tokens import Boundary, Token
from recurra.kinds.utterances import Utterance
from recurra.kinds.verdicts import Verdict

json_line = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_BOUNDARY_NAMES = {boundary.value: boundary.name.lower() for boundary in Boundary}


def as_object(result: Result, kind: type[Any], labels: Sequence[str]) -> dict[str, Any]:
    """`kind` is what an empty result is to look like, and `labels` are the model's."""
    kind = type(result.items[0]) if result.items else kind
    if kind is Token:
        spans = {"spans": list(map(_rounded, result.spans))} if OUTSIDE in labels else {}
        return {"tokens": _token_objects(result.tokens), **spans}
    if kind is Tensors:
        each = [one.lists() for one in result.tensors] or [{}]
        values = {name: [one[name] for one in each] for name in each[0]} if each[1:] else each[0]
        return {"values": {name: _finite(value) for name, value in values.items()}}
    if kind is Verdict:
        shares = result.verdicts[0].probabilities.items() if result.verdicts else ()
        score = round(result.score, 4) if shares else None
        rounded = {label: round(share, 4) for label, share in shares}
        nodes = result.verdicts[0].nodes if result.verdicts else ()
        tokens = {"tokens": _token_objects(nodes)} if nodes else {}
        return {"label": result.label, "score": score, "probabilities": rounded, **tokens}
    if kind is Utterance:
        utterances = list(map(_rounded, result.utterances))
        score = round(result.score, 4) if utterances else None
        return {"text": result.text, "score": score, "utterances": utterances}
    if scored := [token for passage in result.passages for token in passage.tokens]:
        return {
            "text": result.text,
            "score": round(result.score, 4),
            "tokens": _token_objects(scored),
        }
    ended = Result.of([passage for passage in result.passages if passage.done])
    score = round(ended.score, 4) if ended.passages else None
    return {"text": result.text, "score": score, "passages": _passage_objects(result.passages)}


def as_text(result: Result) -> str:
    if result.tokens:
        return " ".join([f"{token.text}/{token.label}" for token in result.tokens])
    if result.tensors:
        return json_line(as_object(result, Tensors, ())["values"])
    return result.label or result.text


def stream_objects(items: list[Any], labels: Sequence[str]) -> list[dict[str, Any]]:
    """For the finals of an update, or its guess. Verdicts, scored lines and tensors are an object
    each."""
    if not items:
        return []
    apart = isinstance(items[0], Verdict | Tensors) or bool(getattr(items[0], "tokens", None))
    groups = [[item] for item in items] if apart else [items]
    return [as_object(Result.of(group), type(items[0]), labels) for group in groups]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are null."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return value if math.isfinite(value) else None


def _rounded(value: Any) -> Any:
    """Named tuples as objects, with floats to four places."""
    if isinstance(value, tuple):
        parts = list(map(_rounded, value))
        return dict(zip(value._fields, parts, strict=True)) if hasattr(value, "_fields") else parts
    return round(value, 4) if isinstance(value, float) else value


def _passage_objects(passages: Iterable[Passage]) -> list[dict[str, Any]]:
    objects = [_rounded(one) | {"boundary": _BOUNDARY_NAMES[one.boundary]} for one in passages]
    for one in objects:
        del one["tokens"]
    return objects


def _token_objects(tokens: Iterable[Token]) -> list[dict[str, Any]]:
    return [
        {
            "text": text,
            "start": start,
            "end": end,
            "label": label,
            "score": round(score, 4),
            "boundary": _BOUNDARY_NAMES[boundary],
        }
        for text, start, end, label, score, boundary in tokens
    ]
