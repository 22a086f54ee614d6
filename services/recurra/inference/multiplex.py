"""`Multiplex`: many streams a call, in columns. One stream's fault ends that stream alone."""

from recurra.core.chunks import FLUSH
from recurra.core.errors import BadInput, RecurraError, TooLarge
from recurra.core.limits import MAX_MESSAGE_ENTRIES, STREAM_CREDIT
from recurra.engine.streams import Failure, Opened, Reply
from recurra.inference.driver import Link
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_config
from recurra.wire.results import write_finals, write_guesses
from recurra.wire.status import status_of

_TEXT, _WORDS, _AUDIO = pb.CHUNK_KIND_TEXT, pb.CHUNK_KIND_WORDS, pb.CHUNK_KIND_AUDIO


class MultiplexLink(Link):
    async def take(self, request: pb.MultiplexRequest) -> None:
        entries = len(request.streams) + sum(1 + len(group.streams) for group in request.open)
        if entries > MAX_MESSAGE_ENTRIES:
            raise TooLarge(
                f"a message has {entries} opens and chunks; the limit is {MAX_MESSAGE_ENTRIES}"
            )
        ids, kinds, lengths = request.streams[:], request.kinds[:], request.lengths[:]
        if not len(ids) == len(kinds) == len(lengths) or sum(lengths) != len(request.strings):
            raise BadInput(
                "`streams`, `kinds` and `lengths` need one entry a chunk, and `lengths` must add "
                "up to the number of `strings`"
            )
        if kinds.count(_AUDIO) != len(request.audio):
            raise BadInput("`audio` needs one entry for each chunk of that kind")
        for group in request.open:
            await self._open(group)

        call, engine, strings, at = self.call, self.engine, request.strings[:], 0
        audio = iter(request.audio[:])
        ended = set()  # one error is enough for a stream, however many chunks it has here
        for stream_id, kind, length in zip(ids, kinds, lengths, strict=True):
            stream = call.streams.get(stream_id)
            at += length
            samples = next(audio) if kind == _AUDIO else None
            try:
                if stream is None:
                    if kind == pb.CHUNK_KIND_CANCEL or stream_id in ended:
                        continue
                    raise BadInput(f"stream {stream_id} is not open on this call")
                if kind == _WORDS:
                    engine.feed(stream, strings[at - length : at])
                elif kind == _TEXT and length == 1:
                    engine.feed(stream, strings[at - 1])
                elif samples is not None and not length:
                    engine.feed(stream, samples)
                elif kind == pb.CHUNK_KIND_FLUSH and not length:
                    engine.feed(stream, FLUSH)
                elif kind == pb.CHUNK_KIND_CLOSE and not length:
                    engine.close(stream)
                    continue
                elif kind == pb.CHUNK_KIND_CANCEL:
                    engine.drop(stream)
                    continue
                else:
                    raise BadInput(f"a chunk of kind {kind} cannot hold {length} strings")
                if stream.unanswered > STREAM_CREDIT:
                    raise TooLarge(f"the stream sent more than its credit of {STREAM_CREDIT}")
            except RecurraError as error:
                ended.add(stream_id)
                engine.fail(call, stream_id, error)

    async def _open(self, group: pb.OpenStreams) -> None:
        try:
            model, config = await self.driver.model(group.config.model), read_config(group.config)
        except RecurraError as error:
            for stream_id in group.streams:
                self.engine.fail(self.call, stream_id, error)
            return
        opened = []
        for stream_id in group.streams:
            try:
                self.engine.open(self.call, stream_id, model, config)
                opened.append(stream_id)
            except RecurraError as error:
                self.engine.fail(self.call, stream_id, error)
        if opened:
            self.call.post(Opened(opened, model))

    def respond(self, message: Reply | Failure | Opened) -> pb.MultiplexResponse:
        response = pb.MultiplexResponse()
        if isinstance(message, Reply):
            response.streams.extend(message.ids)
            response.credits.extend(message.costs)
            write_finals(message.final, response)
            if message.provisional is not None:
                write_guesses(message.provisional, response)
            if message.closed:
                response.closed.extend(message.closed)
        elif isinstance(message, Opened):
            config = pb.StreamConfig(model=message.model.info.reference)
            response.opened.add(config=config, streams=message.ids)
        else:
            status, detail = status_of(message.error)
            response.failures.add(stream=message.id, code=status.value[0], message=detail)
        return response
