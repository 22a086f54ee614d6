"""The decode pattern: a whole encoder, then a step decoder under search.

Searches join and leave the batch between steps. Their hypotheses lie end to end, so beams of any
width run side by side and no recurrent or output product is padded.
"""

from collections.abc import Sequence

import numpy as np

from recurra.engine.runners.encoder_memory import DeviceMemory, SourceMemory
from recurra.engine.runners.whole import WholeRunner
from recurra.engine.search.beam import Beam
from recurra.runtime.cuda.device_view import AnyArray, all_finite, concatenate
from recurra.runtime.session import Array, Graph

MAX_SEARCHES = 128
_MAX_HYPOTHESES = 640
_OUTPUTS = ("best_scores", "best_ids", "next_state")


class Search:
    __slots__ = ("beam", "error", "rows", "slot")

    def __init__(self, beam: Beam) -> None:
        self.beam = beam
        self.error: Exception | None = None
        self.slot: int | None = None  # while it is in the batch
        self.rows: list[int] = []  # of its live hypotheses, in the runner's state


class DecodeRunner:
    def __init__(self, encoder: Graph, decoder: Graph) -> None:
        self._decoder, keys = decoder, decoder.input_shapes.get("keys")
        self._memory: SourceMemory | DeviceMemory | None = None
        if keys:
            bound = decoder.device.io_binding
            self._memory = DeviceMemory() if bound else SourceMemory(MAX_SEARCHES, *keys[1:3])
        self._encoder = WholeRunner(encoder, ["keys", "values"] if keys else [], ["state"])
        self._searches: list[Search] = []  # by slot
        self._state: AnyArray = np.zeros((0, decoder.input_shapes["state"][1]), np.float32)

    @property
    def idle(self) -> bool:
        return not self._searches

    def room(self) -> tuple[int, int]:
        """How many more searches may join, and how many more hypotheses."""
        hypotheses = sum([search.beam.room for search in self._searches])
        return MAX_SEARCHES - len(self._searches), _MAX_HYPOTHESES - hypotheses

    def join(self, searches: Sequence[Search], x: Array, lengths: list[int]) -> None:
        """Encode the sources, which `x` holds end to end. If that fails, none joins."""
        *seen, state = self._encoder.run(x, lengths)
        first, state = len(self._state), concatenate([self._state, state])
        if self._memory:
            self._memory.extend(seen[0], seen[1], lengths)
        self._state = state
        for row, search in enumerate(searches, first):
            search.slot, search.rows = len(self._searches), [row]
            self._searches.append(search)

    def leave(self, search: Search) -> None:
        slot, search.slot = search.slot, None
        if slot is None:
            return
        last = self._searches.pop()
        if last is not search:
            self._searches[slot], last.slot = last, slot
        if self._memory:
            self._memory.remove(slot)

    def step(self) -> None:
        """Move every search on by a token. One that the model fails on leaves with its `error`."""
        if not self._searches:
            return
        try:
            scores, choices, self._state = self._run(slice(len(self._searches)))
        except Exception:
            if not self._expel_culprits():
                raise
            return
        all_scores, all_choices, first = scores.tolist(), choices.tolist(), 0
        for search in self._searches:
            rows = slice(first, first + len(search.rows))
            parents = search.beam.advance(all_scores[rows], all_choices[rows])
            search.rows, first = [first + parent for parent in parents], rows.stop
        for search in [search for search in self._searches if not search.rows]:
            self.leave(search)

    def _run(self, slots: slice) -> list[AnyArray]:
        searches = self._searches[slots]
        ids, rows, firsts, lasts, collect = (list[int]() for _ in range(5))
        for slot, search in enumerate(searches):
            firsts.append(len(ids))
            ids += search.beam.last_ids()
            rows += search.rows
            lasts.append(len(ids) - 1)
            collect += range(slot, len(search.rows) * len(searches), len(searches))
        # `spread` also tells the graph how many ids to rank. It is never 1 high, since ONNX
        # Runtime has another kernel, which rounds otherwise, for a product with a single row.
        widest = max([search.beam.choices for search in searches])
        spread = np.minimum(np.arange(widest)[:, None] + firsts, lasts)
        feed = {"ids": np.array(ids), "state": self._state[np.array(rows)], "spread": spread}
        if self._memory:
            feed |= self._memory.feed(slots) | {"collect": np.array(collect)}
        outputs = self._decoder.run(_OUTPUTS, feed)
        if not (all_finite(outputs[0]) and all_finite(outputs[2])):
            raise FloatingPointError("the decoder's scores or state are not finite")
        return outputs

    def _expel_culprits(self) -> bool:
        for slot, search in enumerate(self._searches):
            try:
                self._run(slice(slot, slot + 1))
            except Exception as error:
                search.error = error
        culprits = [search for search in self._searches if search.error]
        for search in culprits:
            self.leave(search)
        return bool(culprits)
