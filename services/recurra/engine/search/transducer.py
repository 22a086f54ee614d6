"""Scoring the next token at one step of an encoder's output, for a transducer or for CTC.

A hypothesis's *context* is all of its past that the scores depend on.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from recurra.audio.imported import ImportedModel
from recurra.runtime.session import Array, Graph

Context = tuple[int, ...]

_CACHE_BYTES = 32 * 2**20
_NO_TOKEN = -1
_UNKNOWN = "<unk>"


class Scorer(ABC):
    """Scores hypotheses, a row each. A step emits at most one token."""

    def __init__(self, start: Context, blank: int, unknown: int | None) -> None:
        self.start, self.blank = start, blank
        self.silent = frozenset({blank} if unknown is None else {blank, unknown})
        """The labels that emit no token."""

    @abstractmethod
    def log_probs(self, encoded: Array, contexts: Sequence[Context]) -> Array:
        """Return each label's log probability: [rows, width] -> [rows, labels]."""

    @abstractmethod
    def follow(self, context: Context, label: int) -> tuple[Context, bool]:
        """Return the context after a step with this label, and whether that step emits it."""

    def changes(self, labels: Array, previous: Array | None) -> Array:
        """Return the rows for which `follow` may do anything, given the labels one step before."""
        return np.flatnonzero(labels != self.blank)


class Ctc(Scorer):
    """CTC, whose encoder gives the scores itself. The context is the last step's label."""

    def __init__(self, blank: int, unknown: int | None) -> None:
        super().__init__((blank,), blank, unknown)

    def log_probs(self, encoded: Array, contexts: Sequence[Context]) -> Array:
        return encoded

    def follow(self, context: Context, label: int) -> tuple[Context, bool]:
        return (label,), label not in self.silent and label != context[0]

    def changes(self, labels: Array, previous: Array | None) -> Array:
        return np.arange(len(labels)) if previous is None else (labels != previous).nonzero()[0]


class Transducer(Scorer):
    """A transducer with a stateless decoder. The context is the last few tokens."""

    def __init__(
        self, decoder: Graph, joiner: Graph, context_size: int, blank: int, unknown: int | None
    ) -> None:
        super().__init__((*[_NO_TOKEN] * (context_size - 1), blank), blank, unknown)
        self._decoded, self._joiner = DecoderCache(decoder, self.start), joiner

    def log_probs(self, encoded: Array, contexts: Sequence[Context]) -> Array:
        feed = {"encoded": encoded, "decoded": self._decoded.outputs(contexts)}
        return np.asarray(self._joiner.run(["log_probs"], feed)[0])

    def follow(self, context: Context, label: int) -> tuple[Context, bool]:
        return (context, False) if label in self.silent else ((*context[1:], label), True)


def scorer_for(model: ImportedModel, load: Callable[[str], Graph]) -> Scorer:
    """Build a model's scorer. `load` gives a transducer's graphs by name."""
    unknown = model.symbols.index(_UNKNOWN) if _UNKNOWN in model.symbols else None
    if not model.context_size:
        return Ctc(model.blank, unknown)
    return Transducer(load("decoder"), load("joiner"), model.context_size, model.blank, unknown)


class DecoderCache:
    """The decoder's outputs by context, which all streams share. It is emptied when it is full."""

    def __init__(self, decoder: Graph, start: Context, max_bytes: int = _CACHE_BYTES) -> None:
        self._decoder = decoder
        (first,) = self._run([start])
        self._table = np.empty((max(1, max_bytes // first.nbytes), len(first)), first.dtype)
        self._rows: dict[Context, int] = {}

    def outputs(self, contexts: Sequence[Context]) -> Array:
        """Return the output for each context, running the decoder once for all that are new."""
        rows = self._rows
        try:
            return self._table.take([rows[context] for context in contexts], 0)
        except KeyError:
            missing = [context for context in dict.fromkeys(contexts) if context not in rows]
        if len(rows) + len(missing) > len(self._table):
            rows.clear()
            missing = list(dict.fromkeys(contexts))
            if len(missing) > len(self._table):
                return self._run(contexts)
        first, end = len(rows), len(rows) + len(missing)
        self._table[first:end] = self._run(missing)
        rows.update(zip(missing, range(first, end), strict=True))
        return self._table.take([rows[context] for context in contexts], 0)

    def _run(self, contexts: Sequence[Context]) -> Array:
        feed = {"context": np.array(contexts, np.int64)}
        return np.asarray(self._decoder.run(["decoded"], feed)[0])
