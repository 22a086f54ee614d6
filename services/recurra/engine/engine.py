"""The engine: open streams, feed them, and take turns of choose, run, apply.

It has no thread or event loop. Whoever owns it calls `turn` while `has_work`, and empties each
call's outbox with `collect`.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, groupby
from operator import attrgetter, or_
from typing import Protocol

from recurra.api.config import StreamConfig
from recurra.core.errors import BadInput, InternalError, RecurraError, ServerFull, StreamExpired
from recurra.core.limits import MAX_WORD_CHARS, Limits
from recurra.engine import checkpointing
from recurra.engine.admission import Permits
from recurra.engine.pipeline import StepOutput
from recurra.engine.scheduler import SLICE_COST, Batch, Scheduler
from recurra.engine.streams import (
    NO_NEWS,
    Call,
    CallQueue,
    Failure,
    Model,
    Opened,
    Reply,
    Stream,
)
from recurra.kinds.chunks import FLUSH, Chunk, cost, split
from recurra.kinds.columns import Columns, output_size
from recurra.kinds.results import Progress
from recurra.kinds.tensors import Tensors

_log = logging.getLogger(__name__)
_queue_of, _active_at = attrgetter("queue"), attrgetter("active_at")
_KINDS = {str: "text", list: "text", bytes: "bytes", Tensors: "tensors"}


class Observer(Protocol):
    def ran(self, model: Model, streams: int, queued_s: float, ran_s: float) -> None: ...

    def failed(self, error: RecurraError) -> None:
        """A stream has failed, and its call goes on."""

    def resumed(self) -> None: ...


class Engine:
    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.limits, self._clock = limits, clock
        self.stream_permits = Permits(limits.max_streams, "open streams")
        self.predict_permits = Permits(limits.max_predict_inputs, "Predict inputs at once")
        self.calls: dict[Call, None] = {}
        self.observer: Observer | None = None
        self._scheduler = Scheduler()

    def start_call(self, wake: Callable[[], object] = tuple, *, predict: bool = False) -> Call:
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
        del self.calls[call]

    def open(self, call: Call, stream_id: int, model: Model, config: StreamConfig) -> Stream:
        """`config` has been checked."""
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
            call.permits.give_back()
            raise
        key = model, model.pipeline.gives_partials and not config.finals_only
        if key not in call.queues:
            call.queues[key] = CallQueue(call, *key)
        stream = call.streams[stream_id] = Stream(
            stream_id, call.queues[key], row, config, codec_state, self._clock()
        )
        if config.resumable:
            checkpointing.set_next(stream)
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
        stream = self.open(call, stream_id, model, config)
        try:
            checkpointing.restore(stream, checkpoint, delivered, progress)
        except RecurraError:
            self.drop(stream)
            raise
        if config.resumable:
            checkpointing.set_next(stream)
        if self.observer:
            self.observer.resumed()
        return stream

    def hand_over(self, call: Call) -> Iterator[Reply]:
        """Give the call no more turns. Its last checkpoints are made as they are asked for."""
        for queue in call.queues.values():
            queue.ready.clear()
            queue.partials_due.clear()
        streams = [s for s in call.streams.values() if s.config.resumable]
        unsaved = [s for s in streams if s.position > s.saved_at and not s.is_decoding]
        size = min(
            [checkpointing.streams_at_once(queue.model) for queue in call.queues.values()],
            default=1,
        )
        groups = (unsaved[at : at + size] for at in range(0, len(unsaved), size))
        # One may expire meanwhile, and its row then holds another stream's state.
        alive = ([s for s in group if s.id in call.streams] for group in groups)
        return (NO_NEWS._replace(checkpoints=checkpointing.save_resting(group)) for group in alive)

    def feed(self, stream: Stream, chunk: Chunk) -> None:
        """Queue a chunk. One that is refused changes nothing."""
        if stream.closing:
            raise BadInput("the stream is closed, and takes no more input")
        queue = stream.queue
        if type(chunk) not in queue.takes:
            raise _wrong_kind(queue.model, _KINDS[type(chunk)])
        if self.observer and not stream.inbox:
            stream.active_at = self._clock()
        size = cost(chunk)
        if size <= MAX_WORD_CHARS:
            stream.inbox.append(chunk)
        else:
            stream.inbox += split(chunk, SLICE_COST * queue.budget_multiplier)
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
        queue.call.permits.give_back()
        del queue.call.streams[stream.id]

    def fail(self, call: Call, stream_id: int, error: RecurraError) -> None:
        if stream_id in call.streams:
            self.drop(call.streams[stream_id])
        call.post(Failure(stream_id, error.with_traceback(None)))

    def collect(self, call: Call) -> Reply | Failure | Opened:
        """The call's oldest unsent message."""
        if call.outbox_full:
            for queue in call.queues.values():
                if queue.ready:
                    self._scheduler.add(queue)
        return call.outbox.popleft()

    def expire(self) -> None:
        """End the streams that have had no turn within the idle limit."""
        timeout_s = self.limits.idle_timeout_s
        oldest = self._clock() - timeout_s
        error = StreamExpired(f"the stream was idle for over {timeout_s:g} s, and has ended")
        for call in self.calls:
            for stream in [s for s in call.streams.values() if s.active_at < oldest]:
                if call.outbox_full or not stream.inbox:
                    self.fail(call, stream.id, error)

    def drop_empty_queues(self) -> None:
        """Or a long call would keep alive every version that it ever used."""
        for call in self.calls:
            if len(call.queues) > bool(call.streams):
                used = set(map(_queue_of, call.streams.values()))
                call.queues = {key: queue for key, queue in call.queues.items() if queue in used}

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    @property
    def should_wait_for_batch(self) -> bool:
        """Whether a moment's wait would make the next turn much cheaper for each stream."""
        return self._scheduler.should_wait_for_batch

    def step(self) -> None:
        batch = self._scheduler.choose()
        if not batch.streams:
            return
        model = batch.streams[0].queue.model
        guess = model.pipeline.partials_are_cheap or not self._scheduler.busy
        if self.observer is None:
            self._run(batch, guess)
            return
        started, since = self._clock(), min(map(_active_at, batch.streams))
        self._run(batch, guess)
        self.observer.ran(model, len(batch.streams), started - since, self._clock() - started)

    def _run(self, batch: Batch, guess: bool) -> None:
        """Run and apply a batch. One that fails is tried in halves, so only its culprit fails."""
        streams = batch.streams
        model = streams[0].queue.model
        queues = [(queue, list(members)) for queue, members in groupby(streams, _queue_of)]
        try:
            rows, codec_states = [s.row for s in streams], [s.codec_state for s in streams]
            advance = model.pipeline.advance(model.arena, rows, codec_states, batch.inputs)
            guesses = (
                _guess(model, queues, advance) if guess and model.pipeline.gives_partials else {}
            )
            if advance.state is not None:
                model.arena.commit(advance.rows, advance.state)
        except Exception as error:
            if len(streams) == 1 and streams[0].continue_on_error and not streams[0].closing:
                streams[0].queue.call.post(Failure(streams[0].id, _blame(model, error)))
            elif len(streams) == 1:
                self.fail(streams[0].queue.call, streams[0].id, _blame(model, error))
            else:
                for half in batch.halves():
                    self._run(half, guess)
        else:
            self._apply(batch, queues, advance, guesses)

    def _apply(
        self,
        batch: Batch,
        queues: list[tuple[CallQueue, list[Stream]]],
        advance: StepOutput,
        guesses: dict[CallQueue, Columns],
    ) -> None:
        if advance.is_decoding:
            self._keep_working(batch, advance.is_decoding)
        now, output, repeating = self._clock(), advance.final, False
        for stream, codec_state, size, made in zip(
            batch.streams, advance.codec_states, batch.costs, output.sizes(), strict=True
        ):
            stream.codec_state, stream.active_at = codec_state, now
            stream.position += size
            stream.delivered += made
            if stream.overlap:
                repeating = True
        if repeating:
            output = _without_repeats(batch.streams, output)
        finals = output.split([len(members) for _, members in queues])
        at = 0
        for (queue, members), final in zip(queues, finals, strict=True):
            ids, closed, due = [], [], []
            for stream in members:
                ids.append(stream.id)
                if stream.closing and not stream.inbox and not stream.is_decoding:
                    closed.append(stream.id)
                    self.drop(stream)
                    continue
                if stream.position >= stream.save_at or stream.delivered >= stream.save_after:
                    due.append(stream)
                if queue in guesses:
                    queue.partials_due.pop(stream, None)
                elif queue.wants_partials:
                    self._scheduler.defer_partial(stream)
            costs = batch.costs[at : at + len(ids)]
            at += len(ids)
            saved, spans = (
                checkpointing.save_due(due) if due else (),
                queue.model.pipeline.marks_spans,
            )
            reply = Reply(ids, costs, final, guesses.get(queue), closed, saved, spans)
            reply = _with_news(reply) if advance.is_decoding else reply
            if reply.ids:
                queue.call.post(reply)

    def _keep_working(self, batch: Batch, is_decoding: Sequence[bool]) -> None:
        """Give more turns to streams under search, and hold back their credit until they finish."""
        for index, stream in enumerate(batch.streams):
            owed, stream.is_decoding = stream.owed + batch.costs[index], is_decoding[index]
            stream.owed, batch.costs[index] = (owed, 0) if stream.is_decoding else (0, owed)
            if stream.is_decoding or stream.inbox:
                stream.queue.ready[stream] = None
                self._scheduler.add(stream.queue)


def _wrong_kind(model: Model, given: str) -> BadInput:
    return BadInput(
        f"model {model.info.reference} takes {model.pipeline.takes.value[1]}, not {given}"
    )


def _with_news(reply: Reply) -> Reply:
    """Without the streams that have nothing to say at this step of their search."""
    news = list(map(or_, reply.costs, reply.final.counts))
    ids, costs, counts = (list(compress(c, news)) for c in (*reply[:2], reply.final.counts))
    return Reply(ids, costs, reply.final._replace(counts=counts), None, *reply[4:])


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


def _guess(
    model: Model, queues: list[tuple[CallQueue, list[Stream]]], advance: StepOutput
) -> dict[CallQueue, Columns]:
    """The provisional results of each queue that wants them."""
    owners = (queue for queue, members in queues for _ in members)
    codec_states = [
        codec_state
        for queue, codec_state in zip(owners, advance.codec_states, strict=True)
        if queue.wants_partials
    ]
    if not codec_states:
        return {}
    sizes = {queue: len(members) for queue, members in queues if queue.wants_partials}
    return dict(
        zip(
            sizes,
            model.pipeline.partial_results(codec_states).split([*sizes.values()]),
            strict=True,
        )
    )


def _blame(model: Model, error: Exception) -> RecurraError:
    if isinstance(error, RecurraError):
        return error
    _log.error("a model failed on a stream", exc_info=error, extra={"model": model.info.reference})
    return InternalError(f"model {model.info.reference} failed on this input; see the server's log")
