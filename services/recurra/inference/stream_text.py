"""`StreamText`: one stream a call."""

from recurra.core.chunks import FLUSH
from recurra.core.errors import BadInput
from recurra.core.results import Token
from recurra.engine.streams import Failure, Opened, Reply, Stream
from recurra.inference.driver import Link
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_decoding, write_passages, write_tokens


class TextLink(Link):
    _stream: Stream | None = None
    _unsent_reference = ""

    async def take(self, request: pb.StreamTextRequest) -> None:
        engine, stream = self.engine, self._stream
        if request.HasField("config") != (stream is None):
            raise BadInput("`config` belongs in a stream's first message, and in no other")
        if stream is None:
            config, model = request.config, await self.driver.model(request.config.model)
            stream = engine.open(
                self.call, 0, model, finals_only=config.finals_only, decoding=read_decoding(config)
            )
            self._stream, self._unsent_reference = stream, model.info.reference
        elif not self.call.streams:  # it has failed, which the client is about to hear
            return
        engine.feed(stream, request.text or request.words.words[:])
        if request.close:
            self.stop_reading()
        elif request.flush:
            engine.feed(stream, FLUSH)

    def respond(self, message: Reply | Failure | Opened) -> pb.StreamTextResponse:
        if isinstance(message, Failure):
            raise message.error
        assert isinstance(message, Reply) and self._stream is not None
        response = pb.StreamTextResponse()
        if message.final.kind is Token:
            write_tokens(zip(*message.final.fields, strict=True), response.final)
        else:
            write_passages(zip(*message.final.fields, strict=True), response.passages)
        if message.provisional is not None:
            write_tokens(zip(*message.provisional.fields, strict=True), response.provisional)
        elif self._stream.lane.guesses and not response.final:
            response.keep_provisional = True
        if self._unsent_reference:
            response.model, self._unsent_reference = self._unsent_reference, ""
        return response
