"""`Multiplex`: many streams a call, in columns. One stream's fault ends that stream alone."""

from itertools import zip_longest

from recurra.core.errors import BadInput, RecurraError, TooLarge
from recurra.core.limits import MAX_MESSAGE_ENTRIES, STREAM_CREDIT
from recurra.engine import checkpointing
from recurra.engine.streams import NO_NEWS, Checkpoint, Failure, Model, Opened, Reply
from recurra.inference.call_handler import CallHandler
from recurra.kinds.chunks import FLUSH
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_config
from recurra.wire.results import CODEC_OF
from recurra.wire.results.tokens import write_spans
from recurra.wire.status import status_of
from recurra.wire.tensors import checked, read_tensor_columns

_TEXT, _WORDS, _BYTES = pb.CHUNK_KIND_TEXT, pb.CHUNK_KIND_WORDS, pb.CHUNK_KIND_BYTES
_TENSORS = pb.CHUNK_KIND_TENSORS


class MultiplexHandler(CallHandler):
    """Handles one `Multiplex` call."""

    response_type, farewell = pb.MultiplexResponse, pb.MultiplexResponse(leaving=True)
    eager = True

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
        if kinds.count(_BYTES) != len(request.data):
            raise BadInput("`data` needs one entry for each chunk of bytes")
        if kinds.count(_TENSORS) != len(request.tensors.data):
            raise BadInput("`tensors` needs one entry for each chunk of that kind")
        every_tensors = read_tensor_columns(request.tensors) if _TENSORS in kinds else []
        tensors, sizes = iter(every_tensors), dict[int, int]()  # in bytes, by id of checked layout
        if request.HasField("checkpoint_part"):
            self.take_part(request.checkpoint_part)
        for group in request.open:
            await self._open(group)

        call, engine, strings, at = self.call, self.engine, request.strings[:], 0
        data = iter(request.data[:])
        ended = set()  # one error is enough for a stream, however many chunks it has here
        for stream_id, kind, length in zip(ids, kinds, lengths, strict=True):
            stream = call.streams.get(stream_id)
            at += length
            piece = next(data) if kind == _BYTES else None
            arrays = next(tensors) if kind == _TENSORS else None
            try:
                if stream is None:
                    if kind == pb.CHUNK_KIND_CANCEL or stream_id in ended:
                        continue
                    raise BadInput(f"stream {stream_id} is not open on this call")
                if kind == _WORDS:
                    engine.feed(stream, strings[at - length : at])
                elif kind == _TEXT and length == 1:
                    engine.feed(stream, strings[at - 1])
                elif piece is not None and not length:
                    engine.feed(stream, piece)
                elif arrays is not None and not length:
                    if sizes.get(id(arrays.layout)) != len(arrays.data):
                        sizes[id(arrays.layout)] = len(checked(arrays).data)
                    engine.feed(stream, arrays)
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
                if stream.unanswered > stream.credit:
                    raise TooLarge(f"the stream sent more than its credit of {STREAM_CREDIT}")
            except RecurraError as error:
                ended.add(stream_id)
                engine.fail(call, stream_id, error)

    async def _open(self, group: pb.OpenStreams) -> None:
        """Open or resume a group of streams, and report each as opened or failed."""
        if group.resumes and len(group.resumes) != len(group.streams):
            raise BadInput("`resumes` needs one entry for each of `streams`, or none")
        resumes = list(zip_longest(group.streams, group.resumes))
        checkpoints = [self.checkpoint_of(stream_id, resume) for stream_id, resume in resumes]
        try:
            if group.config.cursors:
                raise BadInput("`cursors` is for the calls that carry one stream; use `resumable`")
            reference, config = group.config.model, read_config(group.config)
            await self.driver.model(reference)
        except RecurraError as error:
            for stream_id in group.streams:
                self.engine.fail(self.call, stream_id, error)
            return
        opened: dict[Model, tuple[list[int], list[Checkpoint]]] = {}
        for (stream_id, resume), checkpoint in zip(resumes, checkpoints, strict=True):
            try:
                stream = await self.open(stream_id, reference, config, resume, checkpoint)
            except RecurraError as error:
                self.engine.fail(self.call, stream_id, error)
                continue
            ids, first_checkpoints = opened.setdefault(stream.queue.model, ([], []))
            ids.append(stream_id)
            first_checkpoints += checkpointing.on_opening(stream, checkpoint)
        for model, (ids, first_checkpoints) in opened.items():
            self.call.post(Opened(ids, model, first_checkpoints))

    def send_heartbeat(self) -> None:
        self.call.post(NO_NEWS)

    def respond(self, message: Reply | Failure | Opened) -> pb.MultiplexResponse:
        response = pb.MultiplexResponse()
        if isinstance(message, Reply):
            response.streams.extend(message.ids)
            response.credits.extend(message.costs)
            codec = CODEC_OF[message.final.kind]
            codec.write_finals(message.final, response)
            if message.spans:
                found = response.spans
                found.counts.extend([write_spans(row, found.spans) for row in message.final.rows()])
            if message.provisional is not None:
                codec.write_partials(message.provisional, response)
            if message.closed:
                response.closed.extend(message.closed)
        elif isinstance(message, Opened):
            config = pb.StreamConfig(model=message.model.info.reference)
            response.opened.add(config=config, streams=message.ids)
        else:
            if self.engine.observer:
                self.engine.observer.failed(message.error)
            status, detail = status_of(message.error)
            response.failures.add(stream=message.id, code=status.value[0], message=detail)
            return response
        for stream_id, position, data in message.checkpoints:
            response.checkpoints.add(stream=stream_id, position=position, data=data)
        return response
