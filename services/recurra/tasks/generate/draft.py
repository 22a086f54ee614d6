"""The text that is being written after a prompt."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple


class Draft(NamedTuple):
    tokens: int = 0  # how many have been chosen
    score: float = 0.0  # their log-probability
    unsent: str = ""
    partial: bytes = b""  # of a character
    drops_space: bool = False  # the next token's space is there already
    sent: bool = False  # whether any text has been
    stopped: bool = False

    def grown(self, written: bytes, score: float, stops: Sequence[str], spaces: bool) -> "Draft":
        """With one more token. With `spaces`, the first word of a line drops its space."""
        data = self.partial + (written.removeprefix(b" ") if self.drops_space else written)
        text, used = codecs.utf_8_decode(data, "replace", False)
        unsent, stopped = self.unsent + text, False
        if stops:
            near = max(0, len(self.unsent) - max(map(len, stops)))
            if found := [at for stop in stops if (at := unsent.find(stop, near)) >= 0]:
                unsent, stopped = unsent[: min(found)], True
        line_starts = spaces and written == b"\n"
        fields = self.tokens + 1, self.score + score, unsent, data[used:], line_starts
        return tuple.__new__(Draft, (*fields, self.sent, stopped))

    def certain(self, stops: Sequence[str]) -> int:
        """How much of the unsent text cannot be the start of a stop string."""
        text = self.unsent
        for at in range(max(0, len(text) - max(map(len, stops), default=0)), len(text)):
            if any(stop.startswith(text[at:]) for stop in stops):
                return at
        return len(text)
