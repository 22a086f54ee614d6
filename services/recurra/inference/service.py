"""The handlers of `recurra.v1.Inference`."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from recurra.engine.predict import make_ready, predicting
from recurra.hosting.access import Access
from recurra.hosting.handlers import Handlers
from recurra.inference.driver import Driver, Signal
from recurra.inference.multiplex import MultiplexLink
from recurra.inference.single import SpeechLink, TextLink
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_decoding, read_input, write_info
from recurra.wire.results import write_result

if TYPE_CHECKING:
    from recurra.hosting.metrics import Metrics

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name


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
        write_result(result, response.results.add(), model.pipeline.marks_spans)
    return response


async def _list_models(driver: Driver, _: pb.ListModelsRequest) -> pb.ListModelsResponse:
    models = await asyncio.to_thread(driver.catalog.list)
    return pb.ListModelsResponse(models=map(write_info, models))


async def _get_model(driver: Driver, request: pb.GetModelRequest) -> pb.ModelInfo:
    return write_info((await driver.model(request.model)).info)


def handlers(driver: Driver, access: Access, metrics: "Metrics | None") -> Handlers:
    made = Handlers(SERVICE, access, metrics)
    made.unary("Predict", pb.PredictRequest, partial(_predict, driver))
    made.unary("ListModels", pb.ListModelsRequest, partial(_list_models, driver))
    made.unary("GetModel", pb.GetModelRequest, partial(_get_model, driver))
    made.streaming("StreamText", pb.StreamTextRequest, partial(TextLink.handle, driver))
    made.streaming("StreamSpeech", pb.StreamSpeechRequest, partial(SpeechLink.handle, driver))
    made.streaming("Multiplex", pb.MultiplexRequest, partial(MultiplexLink.handle, driver))
    return made
