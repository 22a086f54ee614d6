"""The handlers of `recurra.v1.Inference`."""

from functools import partial
from typing import TYPE_CHECKING

from recurra.api.steps import StepInput, StepResult, failed
from recurra.core.errors import RecurraError
from recurra.engine.step_call import Key, check_count, resolve
from recurra.hosting.access import Access
from recurra.hosting.handlers import Handlers
from recurra.inference.backend import EngineBackend
from recurra.inference.driver import Driver
from recurra.inference.multiplex import MultiplexHandler
from recurra.inference.single import SeriesHandler, SpeechHandler, TextHandler
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_decoding, read_input, write_info
from recurra.wire.results import write_result
from recurra.wire.steps import read_step_input, write_step_result

if TYPE_CHECKING:
    from recurra.hosting.metrics import Metrics

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name


async def _predict(driver: Driver, request: pb.PredictRequest) -> pb.PredictResponse:
    model = await driver.model(request.model)
    inputs = []
    for index, message in enumerate(request.inputs):
        try:
            inputs.append(read_input(message))
        except RecurraError as error:
            raise error.of_input(index) from None
    results = await EngineBackend(driver).run(model, inputs, read_decoding(request))
    response = pb.PredictResponse(model=model.info.reference)
    for result in results:
        write_result(result, response.results.add(), model.pipeline.marks_spans)
    return response


async def _step(driver: Driver, request: pb.StepRequest) -> pb.StepResponse:
    check_count(len(request.inputs))
    inputs: list[StepInput | StepResult] = []
    for message in request.inputs:
        try:
            inputs.append(read_step_input(message))
        except RecurraError as error:
            inputs.append(failed(StepInput(state=message.state), error))
    keys = await resolve(driver.model, request.model, inputs)
    answers = await driver.step_keys(keys, read_decoding(request))
    response, observer = pb.StepResponse(), driver.engine.observer
    for key, answer in zip(keys, answers, strict=True):
        spans = isinstance(key, Key) and key.model.pipeline.marks_spans
        write_step_result(answer, response.outputs, spans)
        if answer.error and observer:
            observer.failed(answer.error)
    return response


async def _list_models(driver: Driver, request: pb.ListModelsRequest) -> pb.ListModelsResponse:
    models = await EngineBackend(driver).models(every_version=request.every_version)
    return pb.ListModelsResponse(models=map(write_info, models))


async def _get_model(driver: Driver, request: pb.GetModelRequest) -> pb.ModelInfo:
    return write_info((await driver.model(request.model)).info)


def handlers(driver: Driver, access: Access, metrics: "Metrics | None") -> Handlers:
    """Register every method of the service."""
    made = Handlers(SERVICE, access, metrics)
    made.unary("Predict", pb.PredictRequest, partial(_predict, driver))
    made.unary("Step", pb.StepRequest, partial(_step, driver))
    made.unary("ListModels", pb.ListModelsRequest, partial(_list_models, driver))
    made.unary("GetModel", pb.GetModelRequest, partial(_get_model, driver))
    made.streaming("StreamText", pb.StreamTextRequest, partial(TextHandler.handle, driver))
    made.streaming("StreamSpeech", pb.StreamSpeechRequest, partial(SpeechHandler.handle, driver))
    made.streaming("StreamSeries", pb.StreamSeriesRequest, partial(SeriesHandler.handle, driver))
    made.streaming("Multiplex", pb.MultiplexRequest, partial(MultiplexHandler.handle, driver))
    return made
