"""`StreamText`, `StreamSpeech` and `StreamSeries`: one stream a call."""

from collections.abc import Iterator, Sequence
from typing import Any

from recurra.core.errors import BadInput
from recurra.engine import checkpointing
from recurra.engine.cursors import Cursor, Ledger
from recurra.engine.streams import NO_NEWS, Checkpoint, Failure, Opened, Reply, Stream
from recurra.inference.call_handler import CallHandler
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.tensors import NO_TENSORS
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_config, write_resume
from recurra.wire.results import CODEC_OF
from recurra.wire.results.tokens import write_spans
from recurra.wire.tensors import checked, read_tensors


class _SingleHandler(CallHandler):
    """Handles a call that carries one stream. An error of that stream ends the call."""

    eager = True
    _stream: Stream | None = None
    _unsent_reference = ""
    _first_checkpoints: Sequence[Checkpoint] = ()  # sent in the first response, with the model
    _ledger: Ledger | None = None  # for a stream with `cursors`

    def _chunk(self, request: Any) -> Chunk:
        """Return a request's chunk, which is empty if it has no data."""
        raise NotImplementedError

    def _results(self, reply: Reply) -> Any:
        """Return a response that holds the reply's finals and partial result."""
        codec, response = CODEC_OF[reply.final.kind], self.response_type()
        if field := codec.stream_fields.get(self.response_type):
            codec.write(zip(*reply.final.fields, strict=True), getattr(response, field))
        elif any(reply.final.counts):
            raise BadInput(f"this call cannot carry {codec.kind.name}; use Multiplex or Predict")
        if reply.provisional is not None:
            codec.write_stream_partial(reply.provisional, response)
        return response

    async def take(self, request: Any) -> None:
        engine, stream = self.engine, self._stream
        if stream is None and request.HasField("checkpoint_part"):
            self.take_part(request.checkpoint_part)
            if not request.HasField("config"):
                return
        if request.HasField("config") != (stream is None):
            raise BadInput("`config` belongs in a stream's first message, and in no other")
        if stream is None:
            if request.config.cursors or request.resume.cursor:
                await self._open_with_cursors(request)
                return
            resume = request.resume if request.HasField("resume") else None
            config, checkpoint = read_config(request.config), self.checkpoint_of(0, resume)
            stream = await self.open(0, request.config.model, config, resume, checkpoint)
            self._first_checkpoints = checkpointing.on_opening(stream, checkpoint)
            self._stream, self._unsent_reference = stream, stream.queue.model.info.reference
            if self._chunk(request) in ([], b"", NO_TENSORS):
                stream.position -= 1  # this message is no part of the input that is counted
        elif request.HasField("resume"):
            raise BadInput("`resume` belongs in a stream's first message")
        elif not self.call.streams:  # it has failed, which the client is about to hear
            return
        elif self._ledger:
            self._ledger.feed(self._chunk(request), request.flush and not request.close)
            if request.close:
                self.stop_reading()
            return
        engine.feed(stream, self._chunk(request))
        if request.close:
            self.stop_reading()
        elif request.flush:
            engine.feed(stream, FLUSH)

    async def _open_with_cursors(self, request: Any) -> None:
        """Open or resume a stream whose client counts nothing, and queue its first response."""
        start = resume = None
        checkpoint = self.checkpoint_of(0, request.resume)
        if request.HasField("resume"):
            if not request.config.cursors:
                raise BadInput("to resume from a `cursor`, set `cursors` in the config")
            if request.resume.delivered or request.resume.HasField("progress"):
                raise BadInput("with `cursors`, give a `cursor` in place of a count and `progress`")
            start = Cursor.parse(request.resume.cursor, checkpoint)
            resume = write_resume(start.delivered, start.progress)
        config = read_config(request.config)
        self._stream = stream = await self.open(0, request.config.model, config, resume, checkpoint)
        if request.flush or request.close or self._chunk(request) not in ([], b"", NO_TENSORS):
            raise BadInput("with `cursors`, the first request has no data, `flush` or `close`")
        self._ledger = Ledger(self.engine, stream, start)
        self._unsent_reference = stream.queue.model.info.reference
        self.call.post(NO_NEWS._replace(checkpoints=checkpointing.on_opening(stream, checkpoint)))

    def stop_reading(self) -> None:
        if self._ledger:
            self._ledger.check_replayed()
        super().stop_reading()

    def _in_parts(self, checkpoints: Sequence[Checkpoint]) -> Iterator[Any]:
        for response in super()._in_parts(checkpoints):
            if self._ledger:
                if response.checkpoint_part.last:
                    response.checkpoint_part.messages = self._ledger.note_checkpoint(checkpoints[0])
                response.cursor = self._ledger.cursor()
            yield response

    def respond(self, message: Reply | Failure | Opened) -> Any:
        if isinstance(message, Failure):
            raise message.error
        assert isinstance(message, Reply)
        response = self._results(message)
        checkpoints = message.checkpoints
        if self._unsent_reference:
            response.model, self._unsent_reference = self._unsent_reference, ""
            checkpoints = checkpoints or self._first_checkpoints
        for _, position, data in checkpoints:
            response.checkpoint.position, response.checkpoint.data = position, data
        if ledger := self._ledger:
            ledger.note(message)
            if checkpoints:
                response.checkpoint.messages = ledger.note_checkpoint(checkpoints[0])
            response.cursor = ledger.cursor()
        return response


class TextHandler(_SingleHandler):
    """Handles one `StreamText` call, which carries text or the pieces of images."""

    response_type = pb.StreamTextResponse

    def _chunk(self, request: pb.StreamTextRequest) -> Chunk:
        if chunk := request.text or request.words.words[:] or request.image:
            return chunk
        assert self._stream is not None
        return [] if list in self._stream.queue.cost_of else b""

    def _results(self, reply: Reply) -> pb.StreamTextResponse:
        assert self._stream is not None
        response: pb.StreamTextResponse = super()._results(reply)
        if reply.spans:
            write_spans(reply.final.rows()[0], response.spans)
        if reply.provisional is None and self._stream.queue.wants_partials:
            response.keep_provisional = not any(reply.final.counts)
        return response


class SpeechHandler(_SingleHandler):
    """Handles one `StreamSpeech` call."""

    response_type = pb.StreamSpeechResponse

    def _chunk(self, request: pb.StreamSpeechRequest) -> Chunk:
        return request.audio


class SeriesHandler(_SingleHandler):
    """Handles one `StreamSeries` call."""

    response_type = pb.StreamSeriesResponse

    def _chunk(self, request: pb.StreamSeriesRequest) -> Chunk:
        return checked(read_tensors(request.tensors))
