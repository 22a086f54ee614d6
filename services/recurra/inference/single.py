"""`StreamText`, `StreamSpeech` and `StreamSeries`: one stream a call."""

from collections.abc import Sequence
from typing import Any

from recurra.core.errors import BadInput
from recurra.engine import checkpointing
from recurra.engine.streams import Checkpoint, Failure, Opened, Reply, Stream
from recurra.inference.call_handler import CallHandler
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.tensors import NO_TENSORS
from recurra.kinds.tokens import Token
from recurra.kinds.verdicts import Verdict
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_config
from recurra.wire.results import (
    write_passages,
    write_spans,
    write_tokens,
    write_utterances,
    write_verdict,
)
from recurra.wire.tensors import checked, read_tensors, write_answers


class _SingleHandler(CallHandler):
    _stream: Stream | None = None
    _unsent_reference = ""
    _first_checkpoints: Sequence[Checkpoint] = ()  # they go in the first response, as that does

    def _chunk(self, request: Any) -> Chunk:
        raise NotImplementedError

    def _results(self, reply: Reply) -> Any:
        raise NotImplementedError

    async def take(self, request: Any) -> None:
        engine, stream = self.engine, self._stream
        if stream is None and request.HasField("checkpoint_part"):
            self.take_part(request.checkpoint_part)
            if not request.HasField("config"):
                return
        if request.HasField("config") != (stream is None):
            raise BadInput("`config` belongs in a stream's first message, and in no other")
        if stream is None:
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
        engine.feed(stream, self._chunk(request))
        if request.close:
            self.stop_reading()
        elif request.flush:
            engine.feed(stream, FLUSH)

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
        return response


class TextHandler(_SingleHandler):
    response_type = pb.StreamTextResponse

    def _chunk(self, request: pb.StreamTextRequest) -> Chunk:
        assert self._stream is not None
        nothing: Chunk = [] if list in self._stream.queue.takes else b""
        return request.text or request.image or request.words.words[:] or nothing

    def _results(self, reply: Reply) -> pb.StreamTextResponse:
        assert self._stream is not None
        response = pb.StreamTextResponse()
        final, guess = reply.final, reply.provisional
        if final.kind is Token:
            write_tokens(zip(*final.fields, strict=True), response.final)
            if reply.spans:
                write_spans(final.rows()[0], response.spans)
        elif final.kind is Verdict:
            for verdict in zip(*final.fields, strict=True):
                write_verdict(verdict, response.verdicts.add())
        else:
            write_passages(zip(*final.fields, strict=True), response.passages)
        if guess is None:
            response.keep_provisional = self._stream.queue.wants_partials and not any(final.counts)
        elif guess.kind is Token:
            write_tokens(zip(*guess.fields, strict=True), response.provisional)
        elif guess.counts[0]:
            write_verdict(guess.rows()[0][0], response.running)
        return response


class SpeechHandler(_SingleHandler):
    response_type = pb.StreamSpeechResponse

    def _chunk(self, request: pb.StreamSpeechRequest) -> Chunk:
        return request.audio

    def _results(self, reply: Reply) -> pb.StreamSpeechResponse:
        response = pb.StreamSpeechResponse()
        write_utterances(zip(*reply.final.fields, strict=True), response.final)
        if reply.provisional and reply.provisional.counts[0]:
            response.interim = reply.provisional.fields[0][0]
        return response


class SeriesHandler(_SingleHandler):
    response_type = pb.StreamSeriesResponse

    def _chunk(self, request: pb.StreamSeriesRequest) -> Chunk:
        return checked(read_tensors(request.tensors))

    def _results(self, reply: Reply) -> pb.StreamSeriesResponse:
        response = pb.StreamSeriesResponse()
        items: Any = zip(*reply.final.fields, strict=True)
        if reply.final.kind is Verdict:
            for verdict in items:
                write_verdict(verdict, response.verdicts.add())
        else:
            write_answers(items, response.final)
        if reply.provisional and reply.provisional.counts[0]:
            write_verdict(reply.provisional.rows()[0][0], response.running)
        return response
