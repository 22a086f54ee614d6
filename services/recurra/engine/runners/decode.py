"""Runs an encoder-decoder model: a whole-sequence encoder, then a step decoder under beam search.

Batching is continuous: searches join and leave between steps. Their hypotheses lie end to end, so
beams of any width run side by side and no recurrent or output product is padded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from recurra.engine.runners.encoder_memory import DeviceMemory, SourceMemory
from recurra.engine.runners.whole import WholeRunner
from recurra.engine.search.beam import Beam
from recurra.runtime.cuda.device_view import AnyArray, all_finite, concatenate
from recurra.runtime.session import Array, Graph

MAX_SEARCHES = 128
_MAX_HYPOTHESES = 640
_OUTPUTS = ("best_scores", "best_ids", "next_state")


@dataclass(slots=True, eq=False)
class Search:
    """The beam search for one source, and its place in the runner's batch."""

    beam: Beam
    error: Exception | None = None  # why it left the batch unfinished
    slot: int | None = None  # while it is in the batch
    rows: list[int] = field(default_factory=list)  # of its live hypotheses, in the runner's state


class DecodeRunner:
    """Holds the batch of running searches, with their decoder state and encoder memory."""

    def __init__(self, encoder: Graph, decoder: Graph) -> None:
        self._decoder, keys = decoder, decoder.input_shapes.get("keys")
        self._memory: SourceMemory | DeviceMemory | None = None
        if keys:
            on_device = decoder.device.io_binding
            self._memory = DeviceMemory() if on_device else SourceMemory(MAX_SEARCHES, *keys[1:3])
        self._encoder = WholeRunner(encoder, ["keys", "values"] if keys else [], ["state"])
        self._searches: list[Search] = []  # by slot
        self._state: AnyArray = np.zeros((0, decoder.input_shapes["state"][1]), np.float32)

    @property
    def idle(self) -> bool:
        """Whether no search is running."""
        return not self._searches

    def room(self) -> tuple[int, int]:
        """Return how many more searches may join, and how many more hypotheses."""
        hypotheses = sum([search.beam.room for search in self._searches])
        return MAX_SEARCHES - len(self._searches), _MAX_HYPOTHESES - hypotheses

    def join(self, searches: Sequence[Search], x: Array, lengths: list[int]) -> None:
        """Encode sources, which `x` holds end to end, and add their searches: all or none."""
        *keys_and_values, state = self._encoder.run(x, lengths)
        first, state = len(self._state), concatenate([self._state, state])
        if self._memory:
            self._memory.extend(lengths, *keys_and_values)
        self._state = state
        for row, search in enumerate(searches, first):
            search.slot, search.rows = len(self._searches), [row]
            self._searches.append(search)

    def leave(self, search: Search) -> None:
        """Remove a search if it is in the batch. The last search takes its slot."""
        slot, search.slot = search.slot, None
        if slot is None:
            return
        last = self._searches.pop()
        if last is not search:
            self._searches[slot], last.slot = last, slot
        if self._memory:
            self._memory.remove(slot)

    def step(self) -> None:
        """Extend every search by a token. One that the model fails on leaves with its `error`."""
        if not self._searches:
            return
        try:
            scores, choices, self._state = self._run(slice(len(self._searches)))
        except Exception:
            if not self._remove_failing():
                raise
            return
        all_scores, all_choices, first = scores.tolist(), choices.tolist(), 0
        for search in self._searches:
            rows = slice(first, first + len(search.rows))
            parents = search.beam.advance(all_scores[rows], all_choices[rows])
            search.rows, first = [first + parent for parent in parents], rows.stop
        for search in [search for search in self._searches if not search.rows]:
            self.leave(search)

    def _run(self, slots: slice) -> tuple[Array, Array, AnyArray]:
        """Run the decoder, and return each hypothesis's best scores, their ids and its state."""
        searches = self._searches[slots]
        ids, rows, firsts, lasts, collect = (list[int]() for _ in range(5))
        for slot, search in enumerate(searches):
            firsts.append(len(ids))
            ids += search.beam.last_ids()
            rows += search.rows
            lasts.append(len(ids) - 1)
            collect += range(slot, len(search.rows) * len(searches), len(searches))
        # `spread` [widest, searches] pads the hypotheses into a grid for attention, and `collect`
        # undoes that. Its height also tells the graph how many ids to rank. That is never 1, since
        # ONNX Runtime has another kernel, which rounds differently, for a product with one row.
        widest = max([search.beam.choices for search in searches])
        spread = np.minimum(np.arange(widest)[:, None] + firsts, lasts)
        feed = {"ids": np.array(ids), "state": self._state[np.array(rows)], "spread": spread}
        if self._memory:
            feed |= self._memory.feed(slots) | {"collect": np.array(collect)}
        scores, choices, state = self._decoder.run(_OUTPUTS, feed)
        if not (all_finite(scores) and all_finite(state)):
            raise FloatingPointError("the decoder's scores or state are not finite")
        return scores, choices, state

    def _remove_failing(self) -> bool:
        """Run each search alone, remove those that fail, and return whether any did."""
        for slot, search in enumerate(self._searches):
            try:
                self._run(slice(slot, slot + 1))
            except Exception as error:
                search.error = error
        failing = [search for search in self._searches if search.error]
        for search in failing:
            self.leave(search)
        return bool(failing)
