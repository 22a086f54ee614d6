"""Choosing the next batch: whatever waits, within a budget."""

from itertools import islice
from typing import NamedTuple

from recurra.core.chunks import Chunk, cost
from recurra.engine.streams import Lane, Stream

SLICE_COST = 2048
"""The most input that one stream gets through in a turn, so that no other waits long for it."""
MAX_BATCH_COST = 16 * SLICE_COST
MAX_BATCH_STREAMS = 256
_ENOUGH_TO_RUN, _THIN_SHARE = 64, 8


class Batch(NamedTuple):
    """Streams of one model with a slice of each one's input. A lane's streams are neighbours."""

    streams: list[Stream]
    inputs: list[list[Chunk]]
    costs: list[int]

    def halves(self) -> list["Batch"]:
        parts = slice(len(self.streams) // 2), slice(len(self.streams) // 2, None)
        return [Batch(self.streams[p], self.inputs[p], self.costs[p]) for p in parts]


class Scheduler:
    """Round robin over lanes, and within a lane over its streams."""

    def __init__(self) -> None:
        self._ready: dict[Lane, None] = {}
        self._unguessed: dict[Lane, None] = {}

    @property
    def busy(self) -> bool:
        """Whether input is waiting."""
        return bool(self._ready)

    @property
    def has_work(self) -> bool:
        return bool(self._ready or self._unguessed)

    @property
    def thin(self) -> bool:
        """Whether only live audio waits, and from so few of its model's streams that more is sure
        to follow."""
        count = 0
        for lane in self._ready:
            count += len(lane.ready)
            if not lane.hears or lane.call.predict or count >= _ENOUGH_TO_RUN:
                return False
            if count * _THIN_SHARE >= lane.model.arena.in_use:
                return False
        return bool(count)

    def add(self, lane: Lane) -> None:
        self._ready[lane] = None

    def guess_later(self, stream: Stream) -> None:
        stream.lane.unguessed[stream] = None
        self._unguessed[stream.lane] = None

    def choose(self) -> Batch:
        if not self._ready and self._unguessed:
            self._ready_guesses()
        batch = Batch([], [], [])
        model = next(iter(self._ready)).model if self._ready else None
        visited, room = [], MAX_BATCH_COST * (model.pipeline.lightness if model else 1)
        for lane in self._ready:
            if room <= 0 or len(batch.streams) == MAX_BATCH_STREAMS:
                break
            if lane.call.unread:  # the engine adds it again when its client reads
                visited.append(lane)
            elif lane.model is model:
                visited.append(lane)
                room = _take(lane, batch, room)
        for lane in visited:
            del self._ready[lane]
            if lane.ready and not lane.call.unread:
                self._ready[lane] = None
        return batch

    def _ready_guesses(self) -> None:
        """With nothing else to do, give a turn to streams whose guess was skipped."""
        lane = next(iter(self._unguessed))
        for stream in list(islice(lane.unguessed, MAX_BATCH_STREAMS)):
            lane.ready[stream] = lane.unguessed.pop(stream)
        if not lane.unguessed:
            del self._unguessed[lane]
        self._ready[lane] = None


def _take(lane: Lane, batch: Batch, room: int) -> int:
    """Move input from the lane's streams into the batch, and return the room left."""
    streams, inputs, costs = batch
    ready, before, most = lane.ready, room, SLICE_COST * lane.lightness
    for stream in list(islice(ready, MAX_BATCH_STREAMS - len(streams))):
        if room <= 0:
            break
        del ready[stream]
        chunks, size = stream.inbox, stream.unanswered
        if stream.working:
            chunks, size = [], 0
        elif size <= most:
            stream.inbox = []
        else:
            chunks, size = _slice(chunks, most)
            if stream.inbox:
                ready[stream] = None
        stream.unanswered -= size
        room -= size
        streams.append(stream)
        inputs.append(chunks)
        costs.append(size)
    lane.call.unanswered -= before - room
    return room


def _slice(inbox: list[Chunk], most: int) -> tuple[list[Chunk], int]:
    count, total = 1, cost(inbox[0])  # tensors are never split, and may cost more than a slice
    while count < len(inbox) and total + cost(inbox[count]) <= most:
        total += cost(inbox[count])
        count += 1
    chunks = inbox[:count]
    del inbox[:count]
    return chunks, total
