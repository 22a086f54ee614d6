"""The engine, which opens streams, queues their input and runs it in batches.

Each step chooses a batch, runs it and applies the results. The engine has no thread or event loop:
its owner calls `step` while `has_work`, and empties each call's outbox with `collect`.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from operator import attrgetter, or_
from typing import Protocol

from recurra.api.config import StreamConfig
from recurra.core.errors import BadInput, InternalError, RecurraError, ServerFull, StreamExpired
from recurra.core.limits import MAX_WORD_CHARS, Limits
from recurra.engine import checkpointing
from recurra.engine.admission import Permits
from recurra.engine.batching_policy import QueueLoad
from recurra.engine.pipeline import StepOutput
from recurra.engine.scheduler import Batch, Scheduler
from recurra.engine.streams import NO_NEWS, Call, CallQueue, Failure, Model, Opened, Reply, Stream
from recurra.kinds.base import Progress
from recurra.kinds.chunks import FLUSH, Chunk, split
from recurra.kinds.columns import Columns, output_size
from recurra.kinds.tensors import Tensors

_log = logging.getLogger(__name__)
_queue_of, _active_at = attrgetter("queue"), attrgetter("active_at")
_KINDS = {str: "text", list: "text", bytes: "bytes", Tensors: "tensors"}


class Observer(Protocol):
    """Receives the engine's events, for metrics."""

    def ran(self, model: Model, streams: int, queued_s: float, ran_s: float) -> None:
        """Record a batch: its size, how long its oldest input waited, and how long it ran."""

    def failed(self, error: RecurraError) -> None:
        """Record the failure of a stream whose call goes on."""

    def resumed(self) -> None:
        """Record that a stream has resumed."""


class Engine:
    """Batches the streams of many calls and models. Only one thread may use it at a time."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.limits, self._clock = limits, clock
        self.stream_permits = Permits(limits.max_streams, "open streams")
        self.predict_permits = Permits(limits.max_predict_inputs, "Predict inputs at once")
        self.calls: dict[Call, None] = {}
        self.observer: Observer | None = None
        self._scheduler = Scheduler()

    def start_call(self, wake: Callable[[], object] = tuple, *, predict: bool = False) -> Call:
        """Admit a new call. `wake` is called whenever its outbox gains a message."""
        if len(self.calls) >= self.limits.max_calls:
            raise ServerFull(f"the server is full: it allows {len(self.calls)} calls; try later")
        call = Call(self.predict_permits if predict else self.stream_permits, wake, predict)
        self.calls[call] = None
        return call

    def end_call(self, call: Call) -> None:
        """Free everything that the call holds."""
        for stream in list(call.streams.values()):
            self.drop(stream)
        call.queues.clear()
        call.wake = tuple  # so that the call and its owner are freed without the garbage collector
        del self.calls[call]

    def open(self, call: Call, stream_id: int, model: Model, config: StreamConfig) -> Stream:
        """Admit a new stream in the model's initial state. The caller has validated `config`."""
        if stream_id in call.streams:
            raise BadInput(f"stream {stream_id} is already open on this call")
        if (config.audio is not None) != model.pipeline.takes_audio:
            raise _wrong_kind(model, "audio" if config.audio else "text or an image")
        if config.resumable:
            checkpointing.check_resumable(model)
        codec_state = model.pipeline.begin(config)
        call.permits.take()
        try:
            row = model.arena.allocate()
        except ServerFull:
            call.permits.release()
            raise
        key = model, model.pipeline.gives_partials and not config.finals_only
        if key not in call.queues:
            call.queues[key] = CallQueue(call, *key)
        stream = call.streams[stream_id] = Stream(
            stream_id, call.queues[key], row, config, codec_state, self._clock()
        )
        if config.resumable:
            checkpointing.schedule_next(stream)
        return stream

    def resume(
        self,
        call: Call,
        stream_id: int,
        model: Model,
        config: StreamConfig,
        checkpoint: bytes,
        delivered: int,
        progress: Progress | None = None,
    ) -> Stream:
        """Open a stream and restore it from a checkpoint, as `checkpointing.restore` describes."""
        stream = self.open(call, stream_id, model, config)
        try:
            checkpointing.restore(stream, checkpoint, delivered, progress)
        except RecurraError:
            self.drop(stream)
            raise
        if config.resumable:
            checkpointing.schedule_next(stream)
        if self.observer:
            self.observer.resumed()
        return stream

    def hand_over(self, call: Call) -> Iterator[Reply]:
        """Stop scheduling a call that is moving to another server, and return its last checkpoints.

        They are made lazily, a reply at a time, which bounds the memory that they take.
        """
        for queue in call.queues.values():
            queue.ready.clear()
            queue.partials_due.clear()
        streams = [s for s in call.streams.values() if s.config.resumable]
        unsaved = [s for s in streams if s.position > s.saved_position and not s.is_decoding]
        models = [queue.model for queue in call.queues.values()]
        size = min(map(checkpointing.streams_at_once, models), default=1)
        groups = (unsaved[at : at + size] for at in range(0, len(unsaved), size))
        # A stream may expire meanwhile, and its row then holds another stream's state.
        alive = ([s for s in group if s.id in call.streams] for group in groups)
        saved = map(checkpointing.save_where_possible, alive)
        return (NO_NEWS._replace(checkpoints=checkpoints) for checkpoints in saved)

    def feed(self, stream: Stream, chunk: Chunk) -> None:
        """Queue a chunk of a stream's input. A chunk that is refused changes nothing."""
        if stream.closing:
            raise BadInput("the stream is closed, and takes no more input")
        queue = stream.queue
        if (cost := queue.cost_of.get(type(chunk))) is None:
            raise _wrong_kind(queue.model, _KINDS[type(chunk)])
        if self.observer and not stream.inbox:
            stream.active_at = self._clock()
        size = cost(chunk)
        if size <= MAX_WORD_CHARS:
            stream.inbox.append(chunk)
        else:
            stream.inbox += split(chunk, queue.slice_work)
        stream.unanswered += size
        queue.call.unanswered += size
        if not queue.ready:
            self._scheduler.add(queue)
        queue.ready[stream] = None

    def close(self, stream: Stream) -> None:
        """Flush, and end the stream once all its input is answered."""
        self.feed(stream, FLUSH)
        stream.closing = True

    def drop(self, stream: Stream) -> None:
        """End the stream now, with no reply."""
        queue = stream.queue
        queue.ready.pop(stream, None)
        queue.partials_due.pop(stream, None)
        queue.model.pipeline.release(stream.row)
        queue.model.arena.release(stream.row)
        queue.call.unanswered -= stream.unanswered
        queue.call.permits.release()
        del queue.call.streams[stream.id]

    def fail(self, call: Call, stream_id: int, error: RecurraError) -> None:
        """End a stream if it is open, and report `error` to its client."""
        if stream_id in call.streams:
            self.drop(call.streams[stream_id])
        call.post(Failure(stream_id, error.with_traceback(None)))

    def collect(self, call: Call) -> Reply | Failure | Opened:
        """Pop the call's oldest unsent message, and unpause the call if its outbox was full."""
        if call.outbox_full:
            for queue in call.queues.values():
                if queue.ready:
                    self._scheduler.add(queue)
        return call.outbox.popleft()

    def expire(self) -> None:
        """Fail the streams that have been in no batch within the idle timeout."""
        timeout_s = self.limits.idle_timeout_s
        oldest = self._clock() - timeout_s
        error = StreamExpired(f"the stream was idle for over {timeout_s:g} s, and has ended")
        for call in self.calls:
            for stream in [s for s in call.streams.values() if s.active_at < oldest]:
                if call.outbox_full or not stream.inbox:
                    self.fail(call, stream.id, error)

    def drop_empty_queues(self) -> None:
        """Drop queues with no streams, so that a long call does not keep old models loaded."""
        for call in self.calls:
            if len(call.queues) > bool(call.streams):
                used = set(map(_queue_of, call.streams.values()))
                call.queues = {key: queue for key, queue in call.queues.items() if queue in used}

    @property
    def has_work(self) -> bool:
        """Whether any input, unfinished decoding or skipped partial result waits for a step."""
        return bool(self._scheduler.ready or self._scheduler.partials_due)

    def backlog(self) -> Iterator[QueueLoad]:
        """Describe the waiting input for the batching policy."""
        return self._scheduler.backlog()

    def step(self) -> None:
        """Choose one batch, run it, and post its results to the calls' outboxes."""
        batch = self._scheduler.choose()
        if not batch.streams:
            return
        model = batch.streams[0].queue.model
        # Partial results that cost much are skipped while other input waits.
        with_partials = model.pipeline.gives_partials and (
            model.pipeline.partials_are_cheap or not self._scheduler.ready
        )
        if self.observer is None:
            self._run(model, batch, with_partials)
            return
        started, since = self._clock(), min(map(_active_at, batch.streams))
        self._run(model, batch, with_partials)
        self.observer.ran(model, len(batch.streams), started - since, self._clock() - started)

    def _run(self, model: Model, batch: Batch, with_partials: bool) -> None:
        """Run and apply a batch. One that fails is bisected, so only the faulty stream fails."""
        streams = batch.streams
        try:
            rows, codec_states = [s.row for s in streams], [s.codec_state for s in streams]
            output = model.pipeline.advance(model.arena, rows, codec_states, batch.inputs)
            partials = _partial_results(model, batch, output) if with_partials else {}
            if output.state is not None:
                model.arena.commit(output.rows, output.state)
        except Exception as error:
            if len(streams) > 1:
                for half in batch.halves():
                    self._run(model, half, with_partials)
            elif (stream := streams[0]).continue_on_error and not stream.closing:
                stream.queue.call.post(Failure(stream.id, _error_for_client(model, error)))
            else:
                self.fail(stream.queue.call, stream.id, _error_for_client(model, error))
        else:
            self._apply(batch, output, partials)

    def _apply(self, batch: Batch, output: StepOutput, partials: dict[CallQueue, Columns]) -> None:
        """Update each stream of a batch that succeeded, and post one reply for each queue."""
        streams, _, costs, sizes = batch
        if is_decoding := output.is_decoding:
            self._continue_decoding(batch, is_decoding)
        now, finals, any_overlap = self._clock(), output.final, False
        for stream, codec_state, answered, produced in zip(
            streams, output.codec_states, costs, finals.sizes(), strict=True
        ):
            stream.codec_state, stream.active_at = codec_state, now
            stream.position += answered
            stream.delivered += produced
            if stream.overlap:
                any_overlap = True
        if any_overlap:
            finals = _without_repeats(streams, finals)
        spans, end = streams[0].queue.model.pipeline.marks_spans, 0
        finals_by_queue = finals.split([*sizes.values()])
        for (queue, size), final in zip(sizes.items(), finals_by_queue, strict=True):
            start, end = end, end + size
            ids, closed, due, partial = [], [], [], partials.get(queue)
            for s in streams[start:end]:
                ids.append(s.id)
                if s.closing and not s.inbox and not s.is_decoding:
                    closed.append(s.id)
                    self.drop(s)
                    continue
                if s.position >= s.save_at_position or s.delivered >= s.save_at_delivered:
                    due.append(s)
                if partial is not None:
                    queue.partials_due.pop(s, None)
                elif queue.wants_partials:
                    self._scheduler.defer_partial(s)
            saved = checkpointing.save_due(due) if due else ()
            fields = ids, costs[start:end], final, partial, closed, saved, spans
            reply = tuple.__new__(Reply, fields)  # see `make_all`
            if is_decoding:
                reply = _without_silent_streams(reply)
            if reply.ids:
                queue.call.post(reply)

    def _continue_decoding(self, batch: Batch, is_decoding: Sequence[bool]) -> None:
        """Requeue the streams that are still decoding, and withhold their credit until they end."""
        for index, stream in enumerate(batch.streams):
            owed, stream.is_decoding = stream.decoding_cost + batch.costs[index], is_decoding[index]
            stream.decoding_cost = owed if stream.is_decoding else 0
            batch.costs[index] = owed - stream.decoding_cost
            if stream.is_decoding or stream.inbox:
                stream.queue.ready[stream] = None
                self._scheduler.add(stream.queue)


def _wrong_kind(model: Model, given: str) -> BadInput:
    return BadInput(
        f"model {model.info.reference} takes {model.pipeline.input_kind.description}, not {given}"
    )


def _without_silent_streams(reply: Reply) -> Reply:
    """Remove from a reply the streams that got neither output nor credit at this decoding step."""
    keep = list(map(or_, reply.costs, reply.final.counts))
    ids, costs = list(compress(reply.ids, keep)), list(compress(reply.costs, keep))
    final = reply.final._replace(counts=list(compress(reply.final.counts, keep)))
    return Reply(ids, costs, final, None, reply.closed, reply.checkpoints, reply.spans)


def _without_repeats(streams: list[Stream], output: Columns) -> Columns:
    """Drop from a batch's output what the clients of resumed streams already have."""
    rows = output.rows()
    for index, stream in enumerate(streams):
        if overlap := stream.overlap:
            made, rows[index] = rows[index], overlap.trim(rows[index])
            stream.delivered -= output_size(made) - output_size(rows[index])
            if overlap.passed:
                stream.overlap = None
    return Columns.of(output.kind, rows)


def _partial_results(model: Model, batch: Batch, output: StepOutput) -> dict[CallQueue, Columns]:
    """Compute the partial results of each queue that wants them, in one call to the pipeline."""
    sizes = {queue: size for queue, size in batch.sizes.items() if queue.wants_partials}
    if not sizes:
        return {}
    wanted = (stream.queue.wants_partials for stream in batch.streams)
    partials = model.pipeline.partial_results(list(compress(output.codec_states, wanted)))
    return dict(zip(sizes, partials.split([*sizes.values()]), strict=True))


def _error_for_client(model: Model, error: Exception) -> RecurraError:
    """Return the error to report. An unexpected one is logged, and its details are withheld."""
    if isinstance(error, RecurraError):
        return error
    _log.error("a model failed on a stream", exc_info=error, extra={"model": model.info.reference})
    return InternalError(f"model {model.info.reference} failed on this input; see the server's log")
