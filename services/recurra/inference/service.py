"""The handlers of `recurra.v1.Inference`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from recurra.core.errors import BadInput, InternalError, RecurraError
from recurra.engine.predict import make_ready, predicting
from recurra.inference.driver import Context, Driver, Link, Signal
from recurra.inference.multiplex import MultiplexLink
from recurra.inference.single import SpeechLink, TextLink
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_decoding, read_input, write_info
from recurra.wire.results import write_result
from recurra.wire.status import status_of

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name

_log = logging.getLogger(__name__)


async def _predict(driver: Driver, request: pb.PredictRequest) -> pb.PredictResponse:
    model, news = await driver.model(request.model), Signal()
    inputs = [read_input(message) for message in request.inputs]
    # Reading a thousand recordings' headers would hold up every stream.
    slow = model.pipeline.hears and len(inputs) > 1
    ready = await asyncio.to_thread(make_ready, inputs) if slow else make_ready(inputs)
    with predicting(driver.engine, model, ready, read_decoding(request), news.set) as prediction:
        while not prediction.collect():
            driver.poke()
            await news.wait()
    response = pb.PredictResponse(model=model.info.reference)
    for result in prediction.results():
        write_result(result, response.results.add())
    return response


async def _list_models(driver: Driver, _: pb.ListModelsRequest) -> pb.ListModelsResponse:
    models = await asyncio.to_thread(driver.catalog.list)
    return pb.ListModelsResponse(models=map(write_info, models))


async def _get_model(driver: Driver, request: pb.GetModelRequest) -> pb.ModelInfo:
    return write_info((await driver.model(request.model)).info)


def handlers(driver: Driver) -> grpc.GenericRpcHandler:
    """In place of the generated servicer, which answers a malformed request with UNKNOWN."""

    def unary(kind: type[Message], answer: Callable[[Driver, Any], Awaitable[Message]]) -> Any:
        async def work(data: bytes, _: Context) -> bytes:
            return (await answer(driver, kind.FromString(data))).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(_with_status(work))

    def streaming(kind: type[Message], link: type[Link]) -> Any:
        def work(_: object, context: Context) -> Awaitable[None]:
            return link(driver, context).serve()

        return grpc.stream_stream_rpc_method_handler(_with_status(work), kind.FromString)

    methods = {
        "Predict": unary(pb.PredictRequest, _predict),
        "StreamText": streaming(pb.StreamTextRequest, TextLink),
        "StreamSpeech": streaming(pb.StreamSpeechRequest, SpeechLink),
        "Multiplex": streaming(pb.MultiplexRequest, MultiplexLink),
        "ListModels": unary(pb.ListModelsRequest, _list_models),
        "GetModel": unary(pb.GetModelRequest, _get_model),
    }
    return grpc.method_handlers_generic_handler(SERVICE, methods)


def _with_status(work: Callable[[Any, Context], Awaitable[Any]]) -> Any:
    async def handler(request: Any, context: Context) -> Any:
        try:
            return await work(request, context)
        except RecurraError as error:
            status = status_of(error)
        except DecodeError as error:
            status = status_of(BadInput(str(error)))
        except grpc.aio.BaseError:  # a write to a client that has gone
            return None
        except Exception:
            _log.exception("a call failed")
            status = status_of(InternalError("the server failed on this call; see its log"))
        return await context.abort(*status)

    return handler
