"""The scheduler, which chooses the next batch from the waiting input, within a budget of work.

A stream's credit and position count its input's *cost*, which the protocol fixes. The budget counts
*work*, which is the pipeline's estimate of what that input will make the server do.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from recurra.engine.batching_policy import QueueLoad
from recurra.engine.pipeline import ALWAYS_ESTIMATE, MAX_BATCH_WORK, SLICE_WORK
from recurra.engine.streams import CallQueue, Stream
from recurra.kinds.chunks import Chunk, cost

# Work is never less than cost, so the budgets bound cost too.
SLICE_COST, MAX_BATCH_COST = SLICE_WORK, MAX_BATCH_WORK


class Batch(NamedTuple):
    """Streams of one model with a slice of each one's input. A queue's streams are adjacent."""

    streams: list[Stream]
    inputs: list[list[Chunk]]
    costs: list[int]
    sizes: dict[CallQueue, int]  # how many of the streams each queue has, in their order

    def halves(self) -> list["Batch"]:
        """Split the batch in two, in order."""
        middle = len(self.streams) // 2
        return [self._part(slice(middle)), self._part(slice(middle, None))]

    def _part(self, part: slice) -> "Batch":
        sizes = Counter(stream.queue for stream in self.streams[part])
        return Batch(self.streams[part], self.inputs[part], self.costs[part], sizes)


class Scheduler:
    """Fills batches by round robin over queues, and within a queue over its streams."""

    def __init__(self) -> None:
        # Both are ordered sets, oldest first.
        self.ready: dict[CallQueue, None] = {}  # the queues with streams that need a step
        self.partials_due: dict[CallQueue, None] = {}  # those with skipped partial results

    def add(self, queue: CallQueue) -> None:
        """Put a queue at the end of the round robin, unless it is already there."""
        self.ready[queue] = None

    def defer_partial(self, stream: Stream) -> None:
        """Note that a stream's partial result was skipped, to compute it when no input waits."""
        stream.queue.partials_due[stream] = None
        self.partials_due[stream.queue] = None

    def backlog(self) -> Iterator[QueueLoad]:
        """Describe each ready queue for the batching policy."""
        for queue in self.ready:
            yield queue.is_live_audio, len(queue.ready), queue.model.arena.in_use

    def choose(self) -> Batch:
        """Take the next batch, which may be empty. The oldest ready queue decides its model."""
        if not self.ready and self.partials_due:
            self._requeue_deferred_partials()
        batch = Batch([], [], [], {})
        if (oldest := next(iter(self.ready), None)) is None:
            return batch
        visited, budget = [], MAX_BATCH_WORK * oldest.model.pipeline.budget_multiplier
        streams, most = batch.streams, oldest.max_batch_streams
        for queue in self.ready:
            vacancies = most - len(streams)
            if budget <= 0 or not vacancies:
                break
            if queue.call.outbox_full:  # the engine adds it again when its client reads
                visited.append(queue)
            elif queue.model is oldest.model:
                visited.append(queue)
                budget = _fill(batch, queue, budget, vacancies)
        for queue in visited:
            del self.ready[queue]
            if queue.ready and not queue.call.outbox_full:
                self.ready[queue] = None
        return batch

    def _requeue_deferred_partials(self) -> None:
        """Make ready one batch of the streams whose partial result was skipped.

        Any more would leave the scheduler busy, and so their results would be skipped again.
        """
        queue = next(iter(self.partials_due))
        pipeline = queue.model.pipeline
        budget = MAX_BATCH_WORK * pipeline.budget_multiplier
        for stream in list(islice(queue.partials_due, queue.max_batch_streams)):
            if budget <= 0:
                break
            queue.ready[stream] = queue.partials_due.pop(stream)
            budget -= sum(pipeline.estimate_work(stream.codec_state, [], 0))
        if not queue.partials_due:
            del self.partials_due[queue]
        self.ready[queue] = None


def _fill(batch: Batch, queue: CallQueue, budget: int, vacancies: int) -> int:
    """Move the input of up to `vacancies` streams into the batch, and return the budget left."""
    streams, inputs, costs, sizes = batch
    ready, pipeline, slice_work = queue.ready, queue.model.pipeline, queue.slice_work
    estimate_above, taken, first = queue.estimate_above, 0, len(streams)
    for stream in [*ready] if len(ready) <= vacancies else [*islice(ready, vacancies)]:
        if budget <= 0:
            break
        del ready[stream]
        if stream.is_decoding:
            chunks: list[Chunk] = []
            size = 0
            if estimate_above == ALWAYS_ESTIMATE:
                budget -= sum(pipeline.estimate_work(stream.codec_state, chunks, size))
        elif (size := stream.unanswered) <= estimate_above:
            chunks, stream.inbox, stream.unanswered = stream.inbox, [], 0
            budget -= size
        else:
            chunks = stream.inbox
            if size <= slice_work:
                work, overhead = pipeline.estimate_work(stream.codec_state, chunks, size)
            if size <= slice_work and work <= slice_work:
                stream.inbox, stream.unanswered = [], 0
            else:
                chunks, size = _slice(stream, slice_work)
                work, overhead = pipeline.estimate_work(stream.codec_state, chunks, size)
                if stream.inbox:
                    ready[stream] = None
            budget -= work + overhead
        streams.append(stream)
        inputs.append(chunks)
        costs.append(size)
        taken += size
    queue.call.unanswered -= taken
    if count := len(streams) - first:
        sizes[queue] = count
    return budget


def _slice(stream: Stream, max_work: int) -> tuple[list[Chunk], int]:
    """Take chunks worth `max_work` from the front of the inbox, and return them with their cost.

    The first is taken even if it is worth more. It is not split, because the protocol promises that
    a checkpoint never falls inside a chunk that costs `SLICE_COST` or less.
    """
    inbox, estimate = stream.inbox, stream.queue.model.pipeline.estimate_work
    count = size = work = 0
    for chunk in inbox:
        chunk_cost = cost(chunk)
        work += estimate(stream.codec_state, [chunk], chunk_cost)[0]
        if count and work > max_work:
            break
        count, size = count + 1, size + chunk_cost
    chunks = inbox[:count]
    del inbox[:count]
    stream.unanswered -= size
    return chunks, size
