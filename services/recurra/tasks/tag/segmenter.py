"""Serving the learned segmenter: many streams' raw text to words and sentence ends.

A line runs from the starting state. A character is decided once a space or the look-ahead follows
it, and a word is settled once the character after it is. So chunking cannot change the result.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from recurra.engine.runners.whole import WholeRunner
from recurra.kinds.chunks import Chunk
from recurra.runtime.session import Array, Graph
from recurra.tasks.tag.character_features import (
    GAP,
    LINE_END,
    SENTENCE,
    SPACES,
    CharacterCodec,
    Ints,
    code_points,
)

LONGEST_WORD = 500
_UNSPACED_END = re.compile(rf"[^{SPACES}]*\Z")
_RUN_SCALE = 4


class Held(NamedTuple):
    """A line that has not ended."""

    text: str  # from the start of the first word that is not settled
    decided: int  # how much of it the network has read
    state: bytes


class Found:
    """Stands in for a stream's raw text, up to a flush, ready words or the end of its input."""

    __slots__ = ("ended", "ends", "held", "position", "starts", "words")

    def __init__(self, held: Held, position: int, ended: bool) -> None:
        self.held: Any = held  # once it is segmented, what is left, or "" if it has `ended`
        self.position, self.ended = position, ended  # the position is that of its end
        self.words: list[str] = []
        self.starts: list[int] = []
        self.ends: list[int] = []  # how many of the words precede each end of a sentence


class Segmenter:
    def __init__(self, letters: CharacterCodec, graph: Graph) -> None:
        self._letters = letters
        self._runner = WholeRunner(graph, ["label"], ["next_memory"], _RUN_SCALE)
        self._size: int = graph.input_shapes["memory"][1]
        self._start = Held("", 0, bytes(4 * self._size))

    def check(self, held: Held) -> None:
        """Raises `ValueError` unless a stream could hold this."""
        ahead, word = len(held.text) - held.decided, held.decided
        fits = 0 <= ahead <= self._letters.lookahead and 0 <= word <= LONGEST_WORD
        if not fits or not _UNSPACED_END.match(held.text) or len(held.state) != 4 * self._size:
            raise ValueError("the unsettled text does not fit the model")
        if not np.isfinite(np.frombuffer(held.state, "<f4")).all():
            raise ValueError("the segmenter's state is not finite")

    def split(self, codec_states: list[Any], inputs: list[list[Chunk]]) -> list[list[Any]]:
        """The same chunks, with `Found` in place of raw text. A carry starts with its stream's
        position and its `Held`, if it has one."""
        found: list[Found] = []
        outputs: list[list[Any]] = []
        for (position, held, *_), chunks in zip(codec_states, inputs, strict=True):
            if not held and str not in map(type, chunks):
                outputs.append(chunks)
                continue
            new: list[Any] = []
            text = ""
            for chunk in (*chunks, None):
                if isinstance(chunk, str):
                    text += chunk
                elif chunk or chunk is None:
                    if text or (held and chunk):
                        earlier, decided, state = held or self._start
                        position += len(text)
                        line = Held(earlier + text, decided, state)
                        found.append(Found(line, position, chunk is not None))
                        new.append(found[-1])
                        text = held = ""
                    if isinstance(chunk, list):
                        position += len("".join(chunk)) + len(chunk)
                    new += [chunk] if chunk else ()
            outputs.append(new)
        if found:
            self._segment(found)
        return outputs

    def _segment(self, found: list[Found]) -> None:
        """The texts are laid end to end, so that arrays do the work of each character."""
        lookahead, at = self._letters.lookahead, 0
        marks: list[int] = []  # for each text: its start, and the range to decide now
        for one in found:
            text, decided, _ = one.held
            limit = len(text)
            if not one.ended:
                limit = _UNSPACED_END.search(text, max(decided, limit - lookahead)).start()  # type: ignore[union-attr]
            marks += at, at + decided, at + limit
            at += len(text) + 1
        whole = "\n".join([one.held.text for one in found]) + "\n" * (lookahead + 1)
        codes, edges = code_points(whole), np.array([*marks, len(whole)])
        ids, firsts, limits = self._letters.ids(codes), edges[:-1:3], edges[2::3]
        new = np.array([False, True, False] * len(found)).repeat(edges[1:] - edges[:-1])
        solid, line_ends = ids > GAP, ids == LINE_END
        steps = np.flatnonzero(new & solid)
        labels, states = self._run(found, ids, steps, np.flatnonzero(line_ends), firsts)

        labels[self._letters.joined(codes, steps)] = 0
        cuts = ~solid  # where a word ends
        cuts[1:] |= ~solid[:-1]
        cuts[0] = True
        cuts[steps[labels > 0]] = True
        cuts[limits] = True
        places = np.flatnonzero(cuts)
        while (long := places[:-1][places[1:] - places[:-1] > LONGEST_WORD]).size:
            places = np.union1d(places, long + LONGEST_WORD)
        line_ends &= new
        line_ends[steps[labels == SENTENCE]] = True
        self._deal(found, whole, marks, places, solid, np.flatnonzero(line_ends), states)

    def _run(
        self, found: list[Found], ids: Array, steps: Ints, line_ends: Ints, firsts: Ints
    ) -> tuple[Array, bytes]:
        """The label of each step, and the state at the end of each text."""
        first_lines, lines = line_ends.searchsorted(firsts), line_ends.searchsorted(steps)
        states = np.zeros((len(line_ends) - self._letters.lookahead, self._size), "<f4")
        saved = b"".join([one.held.state for one in found])
        states[first_lines] = np.frombuffer(saved, "<f4").reshape(-1, self._size)
        labels = steps
        if len(steps):
            lengths = np.bincount(lines)
            runs = np.flatnonzero(lengths)
            x = self._letters.features(ids, steps)
            labels, after = self._runner.run(x, lengths[runs].tolist(), memory=states[runs])
            if not np.isfinite(after).all():
                raise FloatingPointError("the segmenter's state is not finite")
            states[runs] = after
        # Each text's last line is the one before the next text's first.
        return labels, states[np.append(first_lines[1:], 0) - 1].tobytes()

    def _deal(
        self,
        found: list[Found],
        whole: str,
        marks: list[int],
        places: Ints,
        solid: Array,
        sentence_ends: Ints,
        states: bytes,
    ) -> None:
        """Give each text its words. One that reaches the limit of an open text is held back."""
        is_word = solid[places[:-1]]
        starts, ends = places[:-1][is_word], places[1:][is_word]
        firsts, limits, size = marks[::3], marks[2::3], 4 * self._size
        words = [whole[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
        lows, highs = starts.searchsorted([firsts, limits]).tolist()
        breaks = starts.searchsorted(sentence_ends).tolist()
        parts = sentence_ends.searchsorted([*firsts, len(whole)]).tolist()
        offsets = starts.tolist()
        for number, one in enumerate(found):
            low, high, limit, text = lows[number], highs[number], limits[number], one.held.text
            end = firsts[number] + len(text)
            if one.ended:
                one.held = ""
            else:
                keep = limit
                if high > low and offsets[high - 1] + len(words[high - 1]) == limit:
                    high -= 1
                    keep = offsets[high]
                state = states[number * size : (number + 1) * size]
                one.held = Held(whole[keep:end], limit - keep, state)
            shift = one.position - end
            one.words, one.starts = words[low:high], [start + shift for start in offsets[low:high]]
            if parts[number] < parts[number + 1]:
                one.ends = [index - low for index in breaks[parts[number] : parts[number + 1]]]
