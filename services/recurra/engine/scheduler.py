"""Choosing the next batch: whatever waits, within a budget of work.

A stream's credit and position count its input's *cost*, which the protocol fixes. The budget counts
*work*, which is the pipeline's estimate of what that input will make the server do.
"""

from itertools import islice
from typing import NamedTuple

from recurra.engine.pipeline import ALWAYS_ESTIMATE, MAX_BATCH_STREAMS, MAX_BATCH_WORK, SLICE_WORK
from recurra.engine.streams import CallQueue, Model, Stream
from recurra.kinds.chunks import Chunk, cost

# Work is never less than cost, so the budgets bound cost too.
SLICE_COST, MAX_BATCH_COST = SLICE_WORK, MAX_BATCH_WORK
_MAX_BATCH_STATE_FLOATS = 2**24
_ENOUGH_TO_RUN, _THIN_SHARE = 64, 8


class Batch(NamedTuple):
    """Streams of one model with a slice of each one's input. A queue's streams are neighbours."""

    streams: list[Stream]
    inputs: list[list[Chunk]]
    costs: list[int]

    def halves(self) -> list["Batch"]:
        parts = slice(len(self.streams) // 2), slice(len(self.streams) // 2, None)
        return [Batch(self.streams[p], self.inputs[p], self.costs[p]) for p in parts]


class Scheduler:
    """Round robin over queues, and within a queue over its streams."""

    def __init__(self) -> None:
        self._ready: dict[CallQueue, None] = {}
        self._partials_due: dict[CallQueue, None] = {}

    @property
    def busy(self) -> bool:
        """Whether input is waiting."""
        return bool(self._ready)

    @property
    def has_work(self) -> bool:
        return bool(self._ready or self._partials_due)

    @property
    def should_wait_for_batch(self) -> bool:
        """Whether only live audio waits, and from so few of its model's streams that more is sure
        to follow."""
        count = 0
        for queue in self._ready:
            count += len(queue.ready)
            if not queue.takes_audio or queue.call.predict or count >= _ENOUGH_TO_RUN:
                return False
            if count * _THIN_SHARE >= queue.model.arena.in_use:
                return False
        return bool(count)

    def add(self, queue: CallQueue) -> None:
        self._ready[queue] = None

    def defer_partial(self, stream: Stream) -> None:
        stream.queue.partials_due[stream] = None
        self._partials_due[stream.queue] = None

    def choose(self) -> Batch:
        if not self._ready and self._partials_due:
            self._ready_guesses()
        batch = Batch([], [], [])
        if not self._ready:
            return batch
        model = next(iter(self._ready)).model
        visited, room = [], MAX_BATCH_WORK * model.pipeline.budget_multiplier
        max_streams = _max_streams(model)
        for queue in self._ready:
            if room <= 0 or len(batch.streams) == max_streams:
                break
            if queue.call.outbox_full:  # the engine adds it again when its client reads
                visited.append(queue)
            elif queue.model is model:
                visited.append(queue)
                room = _take(queue, batch, room, max_streams)
        for queue in visited:
            del self._ready[queue]
            if queue.ready and not queue.call.outbox_full:
                self._ready[queue] = None
        return batch

    def _ready_guesses(self) -> None:
        """With nothing else to do, queue one batch of the streams whose partial result was skipped.
        Any more would keep the scheduler busy, and so be skipped again."""
        queue = next(iter(self._partials_due))
        room = MAX_BATCH_WORK * queue.budget_multiplier
        for stream in list(islice(queue.partials_due, _max_streams(queue.model))):
            if room <= 0:
                break
            queue.ready[stream] = queue.partials_due.pop(stream)
            room -= sum(queue.model.pipeline.estimate_work(stream.codec_state, [], 0))
        if not queue.partials_due:
            del self._partials_due[queue]
        self._ready[queue] = None


def _max_streams(model: Model) -> int:
    """How many streams a batch may hold. Each one's recurrent state is copied in and out."""
    size = model.pipeline.state_size
    if size * MAX_BATCH_STREAMS <= _MAX_BATCH_STATE_FLOATS:
        return MAX_BATCH_STREAMS
    return _MAX_BATCH_STATE_FLOATS // size or 1


def _take(queue: CallQueue, batch: Batch, room: int, max_streams: int) -> int:
    """Move input from the queue's streams into the batch, and return the room left for work."""
    streams, inputs, costs = batch
    ready, pipeline, most = queue.ready, queue.model.pipeline, SLICE_WORK * queue.budget_multiplier
    plain = min(most, pipeline.estimate_above)  # input up to this cost needs no estimate
    first = len(streams)
    for stream in list(islice(ready, max_streams - first)):
        if room <= 0:
            break
        del ready[stream]
        if stream.is_decoding:
            chunks: list[Chunk] = []
            size = 0
            if plain == ALWAYS_ESTIMATE:
                room -= sum(pipeline.estimate_work(stream.codec_state, chunks, size))
        elif (size := stream.unanswered) <= plain:
            chunks, stream.inbox, stream.unanswered = stream.inbox, [], 0
            room -= size
        else:
            chunks = stream.inbox
            if size <= most:
                work, overhead = pipeline.estimate_work(stream.codec_state, chunks, size)
            if size <= most and work <= most:
                stream.inbox, stream.unanswered = [], 0
            else:
                chunks, size = _slice(stream, most)
                work, overhead = pipeline.estimate_work(stream.codec_state, chunks, size)
                if stream.inbox:
                    ready[stream] = None
            room -= work + overhead
        streams.append(stream)
        inputs.append(chunks)
        costs.append(size)
    queue.call.unanswered -= sum(costs[first:])
    return room


def _slice(stream: Stream, most: int) -> tuple[list[Chunk], int]:
    """Take chunks worth `most` work from the front of the inbox, and return them with their cost.

    The first is taken even if it is worth more. It is not split, because the protocol promises that
    a checkpoint never falls inside a chunk that costs `SLICE_COST` or less.
    """
    inbox, estimate = stream.inbox, stream.queue.model.pipeline.estimate_work
    count = size = work = 0
    for chunk in inbox:
        chunk_cost = cost(chunk)
        work += estimate(stream.codec_state, [chunk], chunk_cost)[0]
        if count and work > most:
            break
        count, size = count + 1, size + chunk_cost
    chunks = inbox[:count]
    del inbox[:count]
    stream.unanswered -= size
    return chunks, size
