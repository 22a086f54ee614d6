"""Serving a captioner: an image's bytes end at a flush, and its caption streams out as a line."""

import io
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import PIL.Image
from pydantic import TypeAdapter

from recurra.core.chunks import Chunk
from recurra.core.image import Image
from recurra.core.limits import MAX_IMAGE_BYTES
from recurra.core.results import Boundary, Passage
from recurra.engine.pipeline import Takes
from recurra.runtime.loader import Loader
from recurra.tasks.caption.pixels import opened, pixels
from recurra.tasks.caption.recipe import CaptionRecipe
from recurra.tasks.documents import Gathered, Gatherer
from recurra.tasks.searching import Carry, Encoded, Job, Searching
from recurra.tasks.sentences import Offset

_PIXELS_AT_ONCE = 1_000_000  # a larger image is decoded on a thread, while other streams go on
_POLL_S = 0.001
_PLACE = TypeAdapter(tuple[Offset, Offset])


class Captioner(Searching):
    takes = Takes.IMAGE

    def __init__(self, loader: Loader) -> None:
        self._recipe = recipe = CaptionRecipe.model_validate(loader.recipe)
        super().__init__(loader, recipe.beam, recipe.length_penalty, Gathered())
        self.vision = loader.graph("vision", one_step=False)
        self._gatherer = Gatherer("an image", MAX_IMAGE_BYTES, "bytes")
        self._thread = ThreadPoolExecutor(1)
        self._decoding: dict[int, tuple[bytes, Future[Any]]] = {}  # by a stream's row
        PIL.Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
        self.sample = Image(file.getvalue())

    def release(self, row: int) -> None:
        super().release(row)
        self._gatherer.release(row)
        if row in self._decoding:
            self._decoding.pop(row)[1].cancel()

    def can_save(self, carry: Carry) -> bool:
        return bool(carry.reading.start == carry.reading.end)

    def dump_carry(self, carry: Carry) -> bytes:
        return super().dump_carry((carry.reading.end, carry.done))

    def parse_carry(self, data: bytes, fresh: Carry) -> Carry:
        position, done = _PLACE.validate_json(data)
        return fresh._replace(reading=Gathered(position, position), done=done)

    def _read(self, row: int, carry: Carry, chunks: list[Chunk]) -> Carry:
        gathered = self._gatherer.add(row, carry.reading, chunks)
        jobs = tuple(
            Job(data, "\n" * bool(number), start, end, Boundary.SENTENCE)
            for number, (data, start, end) in enumerate(gathered.whole, carry.done)
        )
        return carry._replace(reading=gathered._replace(whole=()), jobs=jobs)

    def _deliver(self, row: int, carry: Carry, passages: list[Passage]) -> Carry:
        if not (carry := super()._deliver(row, carry, passages)).jobs:
            self._gatherer.hold(row, carry.reading)
        return carry

    def _encode(self, row: int, source: bytes) -> Encoded | None:
        if row not in self._decoding:
            image = opened(source)
            if image.width * image.height <= _PIXELS_AT_ONCE:
                return self._seen(pixels(image, self._recipe.image_size))
            self._decoding[row] = (
                source,
                self._thread.submit(pixels, image, self._recipe.image_size),
            )
        data, future = self._decoding[row]
        if data is not source:  # a failed batch is being tried again
            self._decoding.pop(row)[1].cancel()
            return None
        if future.running() and self.runner.idle:
            wait([future], _POLL_S)
        return self._seen(self._decoding.pop(row)[1].result()) if future.done() else None

    def _seen(self, square: Any) -> Encoded:
        (x,) = self.vision.run(["y"], {"x": square.astype(np.float32)})
        return Encoded(x, self._recipe.max_sentence_pieces, 1)


load = Captioner
