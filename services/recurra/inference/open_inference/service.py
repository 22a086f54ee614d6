"""The handlers of `inference.GRPCInferenceService`, which the REST routes call too."""

import asyncio
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from recurra.core.errors import BadInput, RecurraError
from recurra.core.limits import MAX_PREDICT_INPUTS
from recurra.hosting.access import Access
from recurra.hosting.handlers import Handlers
from recurra.inference.driver import Driver
from recurra.inference.open_inference.dialects import (
    Dialect,
    datatype_of,
    dialect_of,
    full_shape,
    reference_of,
)
from recurra.inference.open_inference.sequences import InferHandler, infer_whole, sequence_id
from recurra.kinds.signature import FREE
from recurra.v1 import open_inference_pb2 as pb

if TYPE_CHECKING:
    from recurra.hosting.metrics import Metrics

_SERVICE, _PLATFORM = "inference.GRPCInferenceService", "recurra"


async def _dialect(driver: Driver, request: pb.ModelName) -> Dialect:
    return dialect_of(await driver.model(reference_of(request.name, request.version)))


async def live(driver: Driver, _: pb.Nothing) -> pb.Flag:
    """Say that the server is running."""
    return pb.Flag(set=True)


async def ready(driver: Driver, _: pb.Nothing) -> pb.Flag:
    """Say whether the server takes new work."""
    return pb.Flag(set=not driver.draining)


async def model_ready(driver: Driver, request: pb.ModelName) -> pb.Flag:
    """Say whether a model loads, and can answer in this protocol."""
    try:
        await _dialect(driver, request)
    except RecurraError:
        return pb.Flag(set=False)
    return pb.Flag(set=True)


async def server_metadata(driver: Driver, _: pb.Nothing) -> pb.ServerMetadata:
    """Name the server, and the extensions that it has."""
    extensions = ["sequence", "model_configuration"]
    return pb.ServerMetadata(
        name=_PLATFORM, version=metadata.version("recurra"), extensions=extensions
    )


async def model_metadata(driver: Driver, request: pb.ModelName) -> pb.ModelMetadata:
    """Describe a model's inputs and outputs."""
    dialect = await _dialect(driver, request)
    info, batch = dialect.info, FREE if dialect.batches else 1
    answer = pb.ModelMetadata(name=info.name, versions=[str(info.version)], platform=_PLATFORM)
    for ports, field in (dialect.inputs, answer.inputs), (dialect.outputs, answer.outputs):
        for port in ports:
            field.add(name=port.name, datatype=datatype_of(port), shape=full_shape(port, batch))
    return answer


async def model_config(driver: Driver, request: pb.ModelName) -> pb.ConfigResponse:
    """Describe a model as Triton's model configuration extension does."""
    dialect = await _dialect(driver, request)
    most = MAX_PREDICT_INPUTS if dialect.batches else 0
    config = pb.ModelConfig(name=dialect.info.name, platform=_PLATFORM, max_batch_size=most)
    field: Any
    for ports, field in (dialect.inputs, config.input), (dialect.outputs, config.output):
        for port in ports:
            kind = "TYPE_" + datatype_of(port).replace("BYTES", "STRING")
            field.add(
                name=port.name, data_type=kind, dims=port.shape if most else full_shape(port, 1)
            )
    if dialect.needs_sequence:
        idle_s = driver.engine.limits.idle_timeout_s
        config.sequence_batching.max_sequence_idle_microseconds = int(idle_s * 1e6)
    return pb.ConfigResponse(config=config)


async def index(driver: Driver, _: pb.Nothing) -> pb.RepositoryIndex:
    """List the store's models. Those that are loaded are READY."""
    listed = pb.RepositoryIndex()
    for info in await asyncio.to_thread(driver.catalog.list):
        state = "READY" if info.device else "UNAVAILABLE"
        listed.models.add(
            name=info.name, version=str(info.version), state=state, reason=info.problem
        )
    return listed


async def infer(driver: Driver, request: pb.InferRequest) -> pb.InferResponse:
    """Answer a unary request, which cannot be part of a sequence."""
    if sequence_id(request):
        raise BadInput(
            "a sequence belongs to one streaming call, so send its requests on ModelStreamInfer "
            "(start_stream and async_stream_infer in tritonclient.grpc), not ModelInfer"
        )
    await infer_whole(driver, request, response := pb.InferResponse())
    return response


def handlers(driver: Driver, access: Access, metrics: "Metrics | None") -> Handlers:
    """Return the handler of each of the service's methods."""
    made = Handlers(_SERVICE, access, metrics)
    made.unary("ServerLive", pb.Nothing, partial(live, driver))
    made.unary("ServerReady", pb.Nothing, partial(ready, driver))
    made.unary("ServerMetadata", pb.Nothing, partial(server_metadata, driver))
    made.unary("RepositoryIndex", pb.Nothing, partial(index, driver))
    made.unary("ModelReady", pb.ModelName, partial(model_ready, driver))
    made.unary("ModelMetadata", pb.ModelName, partial(model_metadata, driver))
    made.unary("ModelConfig", pb.ModelName, partial(model_config, driver))
    made.unary("ModelInfer", pb.InferRequest, partial(infer, driver))
    made.streaming("ModelStreamInfer", pb.InferRequest, partial(InferHandler.handle, driver))
    return made
