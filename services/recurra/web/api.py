"""The routes that list models and answer whole inputs, over any `Backend`."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Protocol

from aiohttp import web

from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.api.model_info import ModelInfo
from recurra.core.errors import BadInput
from recurra.core.limits import MAX_MEDIA_BODY_BYTES, MAX_MESSAGE_BYTES
from recurra.kinds.audio import AUDIO
from recurra.kinds.base import InputKind, input_kind, result_kind
from recurra.kinds.chunks import Data
from recurra.kinds.image import IMAGE
from recurra.kinds.objects import JsonObject
from recurra.kinds.results import Result
from recurra.kinds.tensors import TENSORS
from recurra.kinds.text import TextKind
from recurra.tasks.describe import with_kinds
from recurra.web import inputs
from recurra.web.bodies import parse_json, parse_object, read_body
from recurra.web.responses import UnsupportedType, json_response

_JSON, _UNTYPED = "application/json", "application/octet-stream"
_TABLES = ("text/csv", "text/tab-separated-values")


class Backend(Protocol):
    """What runs the models: a worker's engine, or an `AsyncClient` of a server."""

    async def models(self, *, every_version: bool = False) -> list[ModelInfo]:
        """List the live version of each model, or with `every_version` all versions."""

    async def model(self, model: str) -> ModelInfo:
        """Load the model that NAME or NAME@VERSION stands for, and describe it."""

    async def predict_many(
        self, model: str, inputs: Sequence[Data], *, decoding: Decoding = DEFAULT_DECODING
    ) -> list[Result]:
        """Answer whole inputs, in order."""


def routes(backend: Backend) -> list[web.RouteDef]:
    """Return the routes for models and predict. Their handlers raise our errors."""
    return [
        web.post("/v1/models/{name}/predict", partial(_predict, backend)),
        web.get("/v1/models/{name}", partial(_get_model, backend)),
        web.get("/v1/models", partial(_list_models, backend)),
    ]


def model_object(info: ModelInfo) -> JsonObject:
    """Describe a model in JSON."""
    return asdict(with_kinds(info))


async def _list_models(backend: Backend, request: web.Request) -> web.Response:
    inputs.refuse_unknown(request.query, ["every_version"], "parameter")
    every = inputs.parse_parameter("every_version", request.query.get("every_version", "0"), bool)
    models = await backend.models()
    live = {info.reference for info in models}
    if every:
        models = await backend.models(every_version=True)
    listed = [model_object(info) | {"live": info.reference in live} for info in models]
    return json_response({"models": listed})


async def _get_model(backend: Backend, request: web.Request) -> web.Response:
    return json_response(model_object(await backend.model(request.match_info["name"])))


async def _predict(backend: Backend, request: web.Request) -> web.Response:
    info = with_kinds(await backend.model(request.match_info["name"]))
    data, decoding = await _read_request(request, info)
    results = await backend.predict_many(info.reference, data, decoding=decoding)
    kind = result_kind(info.result_kind)
    objects = [kind.as_object(result.items, info.labels) for result in results]
    return json_response({"model": info.reference, "results": objects})


async def _read_request(request: web.Request, info: ModelInfo) -> tuple[list[Data], Decoding]:
    """Read a request's inputs by its `Content-Type`, and its decoding settings."""
    kind, media_type = input_kind(info.input_kind), request.content_type
    limit = MAX_MEDIA_BODY_BYTES if kind is AUDIO or kind is IMAGE else MAX_MESSAGE_BYTES
    if media_type != _JSON:
        _check_plain_type(media_type, kind, info)
    body = await read_body(request, limit)
    decoding, table_settings = DEFAULT_DECODING, {}
    if request.query_string:
        query = list(request.query.items())
        if media_type in _TABLES:
            table_settings = {key: text for key, text in query if key in inputs.TABLE_SETTINGS}
        decoding = inputs.decoding_from_query(
            [one for one in query if one[0] not in table_settings]
        )
    if media_type == _JSON:
        given = parse_object(body)
        if (settings := given.pop("decoding", None)) is not None:
            if request.query_string:
                raise BadInput("give decoding settings in the JSON or in the URL, not in both")
            decoding = inputs.decoding_from_json(settings)
        return inputs.inputs_from_json(given, info), decoding
    if isinstance(kind, TextKind):
        return [inputs.text_from_body(body, request.charset)], decoding
    if media_type in _TABLES:
        text = inputs.text_from_body(body, request.charset)
        series = await asyncio.to_thread(inputs.inputs_from_table, text, info, table_settings)
        return series, decoding
    if kind is TENSORS:
        return [inputs.tensors_from_json(parse_json(body), info)], decoding
    return [kind.from_body(body, info.tensor_inputs)], decoding


def _check_plain_type(media_type: str, kind: InputKind, info: ModelInfo) -> None:
    """Refuse a plain body whose type the model does not take. One with no type is of its kind."""
    types: tuple[str, ...]
    if kind is TENSORS:
        types = _TABLES
    elif isinstance(kind, TextKind):
        types = ("text/plain",)
    else:
        types = (f"{kind.name}/*",)
    wildcard = media_type.partition("/")[0] + "/*"
    if not (media_type in types or wildcard in types or media_type == _UNTYPED):
        raise UnsupportedType(
            f"{info.name} takes {kind.description}: set the Content-Type to {types[0]} or "
            f"{_JSON}, not {media_type:.60}"
        )
