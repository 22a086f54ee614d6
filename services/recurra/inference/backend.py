"""A worker's answers to unary calls, apart from any transport."""

import asyncio
from collections.abc import Sequence

from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.api.model_info import ModelInfo
from recurra.engine.predict import make_ready
from recurra.engine.streams import Model
from recurra.inference.driver import Driver
from recurra.kinds.chunks import Data
from recurra.kinds.results import Result
from recurra.store.listing import list_versions
from recurra.tasks.describe import with_kinds


class EngineBackend:
    """Lists and runs the models of one worker. It implements `recurra.web.api.Backend`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    async def models(self, *, every_version: bool = False) -> list[ModelInfo]:
        """List the served version of each model, and with `every_version` the others after."""
        catalog = self._driver.catalog
        models = await asyncio.to_thread(catalog.list)
        if every_version:
            served = {info.reference for info in models}
            stored = await asyncio.to_thread(list, list_versions(catalog.store))
            models += [info for info, _ in stored if info.reference not in served]
        return await asyncio.to_thread(list, map(with_kinds, models))  # it may import tasks

    async def model(self, model: str) -> ModelInfo:
        """Load a model and describe it."""
        return (await self._driver.model(model)).info

    async def predict_many(
        self, model: str, inputs: Sequence[Data], *, decoding: Decoding = DEFAULT_DECODING
    ) -> list[Result]:
        """Answer whole inputs with the model that `model` names."""
        return await self.run(await self._driver.model(model), inputs, decoding)

    async def run(self, model: Model, inputs: Sequence[Data], decoding: Decoding) -> list[Result]:
        """Answer whole inputs with a loaded model."""
        # Reading a thousand recordings' headers would hold up every stream.
        slow = model.pipeline.takes_audio and len(inputs) > 1
        ready = await asyncio.to_thread(make_ready, inputs) if slow else make_ready(inputs)
        return await self._driver.predict(model, ready, decoding)
