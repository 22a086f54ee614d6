"""Runs the learned segmenter, which splits many streams' raw text into words and sentences.

Each line starts from the initial state. A character is labelled once a space or the look-ahead
follows it, and a word is final once the character after it is labelled. So chunking cannot change
the result.
"""

import re
from itertools import chain
from operator import attrgetter

import numpy as np

from recurra.engine.runners.whole import WholeRunner
from recurra.kinds.chunks import Chunk
from recurra.runtime.session import Array, Graph
from recurra.tasks.tag.character_features import (
    GAP,
    LINE_END,
    SENTENCE,
    CharacterCodec,
    Ints,
    code_points,
)
from recurra.tasks.tag.codec_state import PendingLine, SegmentedText, TaggerInput, TaggerState
from recurra.text.segmentation import SPACES

LONGEST_WORD = 500
_LAST_WORD = re.compile(rf"[^{SPACES}]*\Z")
_RUN_SCALE = 4
_held = attrgetter("held")


class Segmenter:
    """Labels each character as starting a word, a sentence or neither, for a batch of streams."""

    def __init__(self, codec: CharacterCodec, graph: Graph) -> None:
        self._codec = codec
        self._runner = WholeRunner(graph, ["label"], ["next_memory"], _RUN_SCALE)
        self._state_size: int = graph.input_shapes["memory"][1]
        self._start = PendingLine("", 0, bytes(4 * self._state_size))

    def check(self, held: PendingLine) -> None:
        """Raise `ValueError` unless a stream could have had this line, as read from a
        checkpoint."""
        ahead, word = len(held.text) - held.decided, held.decided
        fits = 0 <= ahead <= self._codec.lookahead and 0 <= word <= LONGEST_WORD
        if not fits or not _LAST_WORD.match(held.text) or len(held.state) != 4 * self._state_size:
            raise ValueError("the unsegmented text does not fit the model")
        if not np.isfinite(np.frombuffer(held.state, "<f4")).all():
            raise ValueError("the segmenter's state is not finite")

    def split(self, states: list[TaggerState], inputs: list[list[Chunk]]) -> list[TaggerInput]:
        """Return each stream's chunks, with a `SegmentedText` in place of each run of raw text."""
        if str not in map(type, chain.from_iterable(inputs)) and not any(map(_held, states)):
            return list(inputs)
        texts: list[SegmentedText] = []
        outputs: list[TaggerInput] = []
        for state, chunks in zip(states, inputs, strict=True):
            position, held = state.position, state.held
            if not held and str not in map(type, chunks):
                outputs.append(chunks)
                continue
            new: list[Chunk | SegmentedText] = []
            text = ""
            for chunk in (*chunks, None):
                if isinstance(chunk, str):
                    text += chunk
                elif chunk or chunk is None:
                    if text or (held and chunk):
                        earlier = held if isinstance(held, PendingLine) else self._start
                        position += len(text)
                        line = PendingLine(earlier.text + text, earlier.decided, earlier.state)
                        texts.append(SegmentedText(line, position, chunk is not None))
                        new.append(texts[-1])
                        text = held = ""
                    if isinstance(chunk, list):
                        position += len("".join(chunk)) + len(chunk)
                    new += [chunk] if chunk else ()
            outputs.append(new)
        if texts:
            self._segment(texts)
        return outputs

    def _segment(self, texts: list[SegmentedText]) -> None:
        """Fill in the words of `texts`, which are joined so that NumPy handles each character."""
        lookahead, at = self._codec.lookahead, 0
        ranges: list[int] = []  # for each text: its start, and the start and end of what to label
        for one in texts:
            text, decided = one.line.text, one.line.decided
            limit = len(text)
            if not one.ended:
                limit = _LAST_WORD.search(text, max(decided, limit - lookahead)).start()  # type: ignore[union-attr]
            ranges += at, at + decided, at + limit
            at += len(text) + 1
        joined = "\n".join([one.line.text for one in texts]) + "\n" * (lookahead + 1)
        codes, edges = code_points(joined), np.array([*ranges, len(joined)])
        ids, firsts, limits = self._codec.ids(codes), edges[:-1:3], edges[2::3]
        new = np.array([False, True, False] * len(texts)).repeat(edges[1:] - edges[:-1])
        non_space, line_ends = ids > GAP, ids == LINE_END
        steps = np.flatnonzero(new & non_space)
        labels, states = self._run(texts, ids, steps, np.flatnonzero(line_ends), firsts)

        # Cut at every space and labelled word start, but never inside a grapheme cluster.
        labels[self._codec.continues_grapheme(codes, steps)] = 0
        cuts = ~non_space  # where a word ends
        cuts[1:] |= ~non_space[:-1]
        cuts[0] = True
        cuts[steps[labels > 0]] = True
        cuts[limits] = True
        cuts_at = np.flatnonzero(cuts)
        while (long := cuts_at[:-1][cuts_at[1:] - cuts_at[:-1] > LONGEST_WORD]).size:
            cuts_at = np.union1d(cuts_at, long + LONGEST_WORD)
        line_ends &= new
        line_ends[steps[labels == SENTENCE]] = True
        self._distribute(
            texts, joined, ranges, cuts_at, non_space, np.flatnonzero(line_ends), states
        )

    def _run(
        self, texts: list[SegmentedText], ids: Array, steps: Ints, line_ends: Ints, firsts: Ints
    ) -> tuple[Array, bytes]:
        """Run the network over the characters at the indices `steps`, with a sequence for each
        line.

        Returns each of those characters' labels, and the recurrent state at the end of each text.
        """
        first_lines, lines = line_ends.searchsorted(firsts), line_ends.searchsorted(steps)
        states = np.zeros((len(line_ends) - self._codec.lookahead, self._state_size), "<f4")
        saved = b"".join([one.line.state for one in texts])
        states[first_lines] = np.frombuffer(saved, "<f4").reshape(-1, self._state_size)
        labels = steps
        if len(steps):
            lengths = np.bincount(lines)
            runs = np.flatnonzero(lengths)
            x = self._codec.features(ids, steps)
            labels, after = self._runner.run(x, lengths[runs].tolist(), memory=states[runs])
            if not np.isfinite(after).all():
                raise FloatingPointError("the segmenter's state is not finite")
            states[runs] = after
        # Each text's last line is the one before the next text's first.
        return labels, states[np.append(first_lines[1:], 0) - 1].tobytes()

    def _distribute(
        self,
        texts: list[SegmentedText],
        joined: str,
        ranges: list[int],
        cuts_at: Ints,
        non_space: Array,
        sentence_ends: Ints,
        states: bytes,
    ) -> None:
        """Give each text its words. A last word that more input could extend is held back."""
        is_word = non_space[cuts_at[:-1]]
        starts, ends = cuts_at[:-1][is_word], cuts_at[1:][is_word]
        firsts, limits, size = ranges[::3], ranges[2::3], 4 * self._state_size
        words = [joined[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
        lows, highs = starts.searchsorted([firsts, limits]).tolist()
        breaks = starts.searchsorted(sentence_ends).tolist()
        parts = sentence_ends.searchsorted([*firsts, len(joined)]).tolist()
        offsets = starts.tolist()
        for number, one in enumerate(texts):
            low, high, limit, text = lows[number], highs[number], limits[number], one.line.text
            end = firsts[number] + len(text)
            if not one.ended:
                keep = limit
                if high > low and offsets[high - 1] + len(words[high - 1]) == limit:
                    high -= 1
                    keep = offsets[high]
                state = states[number * size : (number + 1) * size]
                one.held = PendingLine(joined[keep:end], limit - keep, state)
            shift = one.position - end
            one.words, one.starts = words[low:high], [start + shift for start in offsets[low:high]]
            if parts[number] < parts[number + 1]:
                one.ends = [index - low for index in breaks[parts[number] : parts[number + 1]]]
