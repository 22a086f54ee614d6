"""Serving a captioner: an image's bytes end at a flush, and its caption streams out as a line."""

import io
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import PIL.Image
from pydantic import TypeAdapter

from recurra.core.limits import MAX_IMAGE_BYTES
from recurra.kinds.chunks import Chunk
from recurra.kinds.image import IMAGE, Image
from recurra.kinds.passages import Passage
from recurra.kinds.tokens import Boundary
from recurra.pipelines.beam_search import BeamSearchPipeline, CodecState, Encoded, Job
from recurra.pipelines.documents import BufferState, DocumentBuffer
from recurra.runtime.loader import Loader
from recurra.tasks.caption.pixels import opened, pixels
from recurra.tasks.caption.recipe import CaptionRecipe
from recurra.text.sentences import Offset

_PIXELS_AT_ONCE = 1_000_000  # a larger image is decoded on a thread, while other streams go on
_POLL_S = 0.001
_PLACE = TypeAdapter(tuple[Offset, Offset])


class Captioner(BeamSearchPipeline):
    input_kind = IMAGE

    def __init__(self, loader: Loader) -> None:
        self._recipe = recipe = CaptionRecipe.model_validate(loader.recipe)
        super().__init__(loader, recipe.beam, recipe.length_penalty, BufferState())
        self.vision = loader.graph("vision", one_step=False)
        self._gatherer = DocumentBuffer("an image", MAX_IMAGE_BYTES, "bytes")
        self._thread = ThreadPoolExecutor(1)
        self._decoding: dict[int, tuple[bytes, Future[Any]]] = {}  # by a stream's row
        PIL.Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
        self.sample = Image(file.getvalue())

    def release(self, row: int) -> None:
        super().release(row)
        self._gatherer.release(row)
        if row in self._decoding:
            self._decoding.pop(row)[1].cancel()

    def can_save(self, codec_state: CodecState) -> bool:
        return bool(codec_state.reading.start == codec_state.reading.end)

    def dump_codec_state(self, codec_state: CodecState) -> bytes:
        return super().dump_codec_state((codec_state.reading.end, codec_state.done))

    def parse_codec_state(self, data: bytes, fresh: CodecState) -> CodecState:
        position, done = _PLACE.validate_json(data)
        return fresh._replace(reading=BufferState(position, position), done=done)

    def _read(self, row: int, codec_state: CodecState, chunks: list[Chunk]) -> CodecState:
        gathered = self._gatherer.add(row, codec_state.reading, chunks)
        jobs = tuple(
            Job(data, "\n" * bool(number), start, end, Boundary.SENTENCE)
            for number, (data, start, end) in enumerate(gathered.whole, codec_state.done)
        )
        return codec_state._replace(reading=gathered._replace(whole=()), jobs=jobs)

    def _deliver(self, row: int, codec_state: CodecState, passages: list[Passage]) -> CodecState:
        if not (codec_state := super()._deliver(row, codec_state, passages)).jobs:
            self._gatherer.hold(row, codec_state.reading)
        return codec_state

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
