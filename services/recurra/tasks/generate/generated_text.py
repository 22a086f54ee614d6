"""The text that is being written after a prompt."""

import codecs
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_LONGEST_TOKEN = 256  # in characters, of those that `forced_token` finds


class GeneratedText(NamedTuple):
    tokens: int = 0  # how many have been chosen
    score: float = 0.0  # their log-probability
    unsent: str = ""
    partial: bytes = b""  # of a character
    drops_space: bool = False  # the next token's space is there already
    sent: bool = False  # whether any text has been
    stopped: bool = False
    forced: str = ""  # what it must write next, since its client had that before it resumed

    def grown(
        self, written: bytes, score: float, stops: Sequence[str], spaces: bool
    ) -> "GeneratedText":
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
        return tuple.__new__(GeneratedText, (*fields, self.sent, stopped, self.forced[len(text) :]))

    def follows(self, written: bytes, spaces: bool) -> bool:
        """Whether a token agrees with the forced text, and leaves a rest that can be written."""
        grown = self._replace(unsent="").grown(written, 0.0, (), spaces)
        text, rest = grown.unsent, grown.forced
        if not rest:
            return text.startswith(self.forced)
        if not self.forced.startswith(text):
            return False
        if spaces:  # tokens are whole words
            return text == "\n" or rest[0].isspace()
        return rest[0] == "\ufffd" or rest[0].encode().startswith(grown.partial)

    def forced_token(self, ids: Mapping[bytes, int], spaces: bool) -> int | None:
        """The longest token that `follows`, from the vocabulary's ids by their bytes."""
        data = self.forced[:_LONGEST_TOKEN].encode().removeprefix(self.partial)
        if self.drops_space and not data.startswith(b"\n"):
            data = b" " + data
        starts = (data[:size] for size in range(len(data), 0, -1))
        return next((ids[one] for one in starts if one in ids and self.follows(one, spaces)), None)

    def certain(self, stops: Sequence[str]) -> int:
        """How much of the unsent text cannot be the start of a stop string."""
        text = self.unsent
        for at in range(max(0, len(text) - max(map(len, stops), default=0)), len(text)):
            if any(stop.startswith(text[at:]) for stop in stops):
                return at
        return len(text)
