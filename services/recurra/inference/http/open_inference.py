"""The Open Inference Protocol's REST form, with Triton's binary tensor extension.

Each route turns its JSON into the gRPC request, and calls the gRPC service's own function.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from aiohttp import web
from google.protobuf.message import Message
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from recurra.core.errors import BadInput
from recurra.inference.driver import Driver
from recurra.inference.open_inference import service
from recurra.inference.open_inference.dialects import raw_from_json, raw_to_json
from recurra.kinds.objects import JsonObject
from recurra.v1 import open_inference_pb2 as pb
from recurra.web.bodies import parse_object, read_body
from recurra.web.responses import json_bytes, json_response

_JSON_LENGTH = "Inference-Header-Content-Length"  # of the JSON, if binary tensors follow it
_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")

_Parameters = dict[str, bool | Annotated[int, Field(ge=-(2**63), lt=2**64)] | float | str] | None


class _Part(BaseModel):
    """An object of a request, any of which may have parameters."""

    model_config = ConfigDict(strict=True)
    parameters: _Parameters = None


class _Output(_Part):
    name: str


class _Input(_Part):
    name: str
    datatype: str
    shape: list[Annotated[int, Field(ge=0, lt=2**63)]]
    data: list[Any] | None = None


class _InferRequest(_Part):
    id: str | None = None
    inputs: list[_Input]
    outputs: list[_Output] | None = None


def routes(driver: Driver) -> list[web.RouteDef]:
    """Return the routes that need the service's token."""
    made = [
        web.get("/v2", partial(_server_metadata, driver)),
        web.post("/v2/repository/index", partial(_index, driver)),
    ]
    for path in _MODEL_PATHS:
        made += [
            web.post(f"{path}/infer", partial(_infer, driver)),
            web.get(path, partial(_model_metadata, driver)),
            web.get(f"{path}/config", partial(_model_config, driver)),
            web.get(f"{path}/ready", partial(_model_ready, driver)),
        ]
    return made


def health_routes(driver: Driver) -> list[web.RouteDef]:
    """Return the routes that probes call, with no token."""
    return [
        web.get("/v2/health/live", partial(_health, driver, "live", service.live)),
        web.get("/v2/health/ready", partial(_health, driver, "ready", service.ready)),
    ]


async def _health(
    driver: Driver, key: str, ask: Callable[..., Awaitable[pb.Flag]], _: web.Request
) -> web.Response:
    flag = await ask(driver, pb.Nothing())
    return json_response({key: flag.set}, 200 if flag.set else 400)


async def _server_metadata(driver: Driver, _: web.Request) -> web.Response:
    described = await service.server_metadata(driver, pb.Nothing())
    described.extensions.remove("sequence")  # a sequence belongs to a streaming call
    described.extensions.append("binary_tensor_data")
    return json_response(_as_json(described))


async def _index(driver: Driver, _: web.Request) -> web.Response:
    return json_response(_as_json(await service.index(driver, pb.Nothing()))["models"])


async def _model_ready(driver: Driver, request: web.Request) -> web.Response:
    flag = await service.model_ready(driver, model := _model_name(request))
    return json_response({"name": model.name, "ready": flag.set}, 200 if flag.set else 400)


async def _model_metadata(driver: Driver, request: web.Request) -> web.Response:
    return json_response(_as_json(await service.model_metadata(driver, _model_name(request))))


async def _model_config(driver: Driver, request: web.Request) -> web.Response:
    response = await service.model_config(driver, _model_name(request))
    return json_response(_as_json(response.config))


async def _infer(driver: Driver, request: web.Request) -> web.Response:
    body = await read_body(request)
    length = request.headers.get(_JSON_LENGTH, str(len(body)))
    if not (length.isdecimal() and len(length) < 10 and int(length) <= len(body)):
        raise BadInput(f"{_JSON_LENGTH} must be a number of bytes within the body")
    try:
        given = _InferRequest.model_validate(parse_object(body[: int(length)]))
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(f"{'.'.join(map(str, problem['loc'])):.100}: {problem['msg']}") from None
    message = _as_message(given, _model_name(request), body[int(length) :])
    return _infer_response(await service.infer(driver, message), given)


def _model_name(request: web.Request) -> pb.ModelName:
    name, version = request.match_info["name"], request.match_info.get("version", "")
    try:
        return pb.ModelName(name=name, version=version)
    except ValueError:
        raise BadInput("the model's name is not UTF-8") from None


def _as_message(given: _InferRequest, model: pb.ModelName, binary: bytes) -> pb.InferRequest:
    """Build the gRPC request. `binary` has the values of the inputs that have no `data`."""
    message = pb.InferRequest(model_name=model.name, model_version=model.version)
    message.id = given.id or ""
    _write_parameters(given.parameters, message.parameters)
    for output in given.outputs or ():
        _write_parameters(output.parameters, message.outputs.add(name=output.name).parameters)
    at = 0
    for tensor in given.inputs:
        message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        size = (tensor.parameters or {}).get("binary_data_size")
        if tensor.data is not None and size is None:
            raw = raw_from_json(tensor.name, tensor.datatype, tensor.data)
        elif tensor.data is None and type(size) is int and size >= 0:
            raw = binary[at : (at := at + size)]
        else:
            raise BadInput(
                f"{tensor.name:.60} needs either `data` or the parameter `binary_data_size`; "
                "an input takes no shared memory"
            )
        message.raw_input_contents.append(raw)
    if at != len(binary):
        raise BadInput(f"the inputs need {at:,} bytes after the JSON, and {len(binary):,} came")
    return message


def _write_parameters(given: _Parameters, field: Any) -> None:
    for name, value in (given or {}).items():
        kind = {bool: "bool", int: "int64", float: "double", str: "string"}[type(value)]
        if isinstance(value, int) and value >= 2**63:
            kind = "uint64"
        setattr(field[name], f"{kind}_param", value)


def _infer_response(answer: pb.InferResponse, given: _InferRequest) -> web.Response:
    """Write each output's values in the JSON or after it, as the request asked."""
    by_default = (given.parameters or {}).get("binary_data_output", False)
    asked = {output.name: output.parameters or {} for output in given.outputs or ()}
    outputs, binary = [], []
    for tensor, raw in zip(answer.outputs, answer.raw_output_contents, strict=True):
        output = _as_json(tensor)
        if asked.get(tensor.name, {}).get("binary_data", by_default):
            output["parameters"] = {"binary_data_size": len(raw)}
            binary.append(raw)
        else:
            output["data"] = raw_to_json(tensor.datatype, raw)
        outputs.append(output)
    header = {
        "model_name": answer.model_name,
        "model_version": answer.model_version,
        "id": answer.id,
        "outputs": outputs,
    }
    if not binary:
        return json_response(header)
    text = json_bytes(header)
    headers = {_JSON_LENGTH: str(len(text)), "Content-Type": "application/octet-stream"}
    return web.Response(body=b"".join([text, *binary]), headers=headers)


def _as_json(message: Message) -> JsonObject:
    """Convert a message, without its maps and its unset parts.

    Protobuf's own JSON would quote 64-bit integers, which the protocol's clients read as numbers.
    """
    converted: JsonObject = {}
    field: Any
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.enum_type:
            converted[field.name] = field.enum_type.values_by_number[value].name
        elif not field.message_type:
            converted[field.name] = list(value) if field.is_repeated else value
        elif not field.is_repeated:
            if message.HasField(field.name):
                converted[field.name] = _as_json(value)
        elif not field.message_type.GetOptions().map_entry:
            converted[field.name] = list(map(_as_json, value))
    return converted
