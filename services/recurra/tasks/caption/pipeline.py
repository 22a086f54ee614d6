"""The captioner's pipeline. A flush ends an image's bytes, and its caption streams out as a
line."""

import io
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from pydantic import TypeAdapter

from recurra.core.limits import MAX_IMAGE_BYTES
from recurra.engine.pipeline import to_json
from recurra.kinds.chunks import Chunk
from recurra.kinds.image import IMAGE, Image
from recurra.kinds.passages import Passage
from recurra.kinds.tokens import Boundary
from recurra.pipelines.beam_search import BeamSearchPipeline, EncoderInput, Job, SearchState
from recurra.pipelines.documents import BufferState, DocumentBuffer
from recurra.runtime.loader import Loader
from recurra.tasks.caption.pixels import opened, pixels
from recurra.tasks.caption.recipe import CaptionRecipe
from recurra.text.sentences import Offset

_MAX_INLINE_PIXELS = 1_000_000  # a larger image is decoded on a thread, while other streams go on
_POLL_S = 0.001
# Where the next image starts, and the captions so far. Any bytes of that image follow a line break.
_CHECKPOINT = TypeAdapter(tuple[Offset, Offset])

CodecState = SearchState[bytes, BufferState[bytes]]


class Captioner(BeamSearchPipeline[bytes, BufferState[bytes]]):
    """Runs each image through the vision graph, and decodes its caption from the result."""

    input_kind = IMAGE

    def __init__(self, loader: Loader) -> None:
        self._recipe = recipe = CaptionRecipe.model_validate(loader.recipe)
        super().__init__(loader, recipe.beam, recipe.length_penalty, BufferState())
        self.vision = loader.graph("vision", one_step=False)
        self._buffer = DocumentBuffer(bytes, "an image", MAX_IMAGE_BYTES, "bytes")
        self._thread = ThreadPoolExecutor(1)
        # Each large image that is on the thread, by its stream's row.
        self._background_decodes: dict[int, tuple[bytes, Future[NDArray[np.uint8]]]] = {}
        PIL.Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
        self.sample = Image(file.getvalue())

    def release(self, row: int) -> None:
        super().release(row)
        self._buffer.release(row)
        if row in self._background_decodes:
            self._background_decodes.pop(row)[1].cancel()

    def can_save(self, codec_state: CodecState) -> bool:
        return codec_state.reader.start == codec_state.reader.end

    def dump_codec_state(self, codec_state: CodecState) -> bytes:
        reader = codec_state.reader
        counts = to_json((reader.start, codec_state.jobs_done)).encode()
        return b"".join([counts, b"\n", *reader.parts]) if reader.start < reader.end else counts

    def parse_codec_state(self, data: bytes, fresh: CodecState) -> CodecState:
        counts, _, unfinished = data.partition(b"\n")
        start, done = _CHECKPOINT.validate_json(counts)
        return fresh._replace(reader=self._buffer.restored(start, unfinished), jobs_done=done)

    def _add_jobs(self, row: int, state: CodecState, chunks: list[Chunk]) -> CodecState:
        buffered = self._buffer.add(row, state.reader, chunks)
        jobs = tuple(
            Job(data, "\n" * bool(number), start, end, Boundary.SENTENCE)
            for number, (data, start, end) in enumerate(buffered.complete, state.jobs_done)
        )
        return state._replace(reader=buffered._replace(complete=()), jobs=jobs)

    def _deliver(self, row: int, state: CodecState, passages: list[Passage]) -> CodecState:
        if not (state := super()._deliver(row, state, passages)).jobs:
            self._buffer.account(row, state.reader)  # the images no longer count as buffered
        return state

    def _encoder_input(self, row: int, source: bytes) -> EncoderInput | None:
        decodes, size = self._background_decodes, self._recipe.image_size
        if row not in decodes:
            image = opened(source)
            if image.width * image.height <= _MAX_INLINE_PIXELS:
                return self._run_vision(pixels(image, size))
            decodes[row] = source, self._thread.submit(pixels, image, size)
        data, future = decodes[row]
        if data is not source:  # a failed batch is being retried
            decodes.pop(row)[1].cancel()
            return None
        if future.running() and self.runner.idle:
            wait([future], _POLL_S)
        return self._run_vision(decodes.pop(row)[1].result()) if future.done() else None

    def _run_vision(self, square: NDArray[np.uint8]) -> EncoderInput:
        """Run the pretrained encoder on one image, which uses up an engine step's encoding."""
        (x,) = self.vision.run(["y"], {"x": square.astype(np.float32)})
        return EncoderInput(x, self._recipe.max_sentence_pieces, 1)
