"""The state of the text that a language model is generating after a prompt."""

import codecs
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MAX_TOKEN_CHARS = 256  # in characters, of those that `forced_token` finds


class GeneratedText(NamedTuple):
    """A generation in progress. In its methods, `spaces` says that the tokens are whole words, each
    with a space before it that the first word of a line must drop."""

    tokens: int = 0  # how many have been sampled
    score: float = 0.0  # their log-probability
    unsent: str = ""
    partial: bytes = b""  # the first bytes of an unfinished character
    drops_space: bool = False  # the next token's leading space is already in the text
    sent: bool = False  # whether any text has been sent
    stopped: bool = False  # whether a stop string has appeared
    forced: str = ""  # text that must come next, since the client received it before resuming

    def extended(
        self, token: bytes, score: float, stops: Sequence[str], spaces: bool
    ) -> "GeneratedText":
        """Return the state after one more token, with the text cut at the first stop string."""
        data = self.partial + (token.removeprefix(b" ") if self.drops_space else token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        unsent, stopped = self.unsent + text, False
        if stops:
            near = max(0, len(self.unsent) - max(map(len, stops)))
            if found := [at for stop in stops if (at := unsent.find(stop, near)) >= 0]:
                unsent, stopped = unsent[: min(found)], True
        tokens, partial, forced = self.tokens + 1, data[used:], self.forced[len(text) :]
        drops_space, total = spaces and token == b"\n", self.score + score
        return GeneratedText(
            tokens, total, unsent, partial, drops_space, self.sent, stopped, forced
        )

    def fits_forced(self, token: bytes, spaces: bool) -> bool:
        """Return whether a token agrees with the forced text, and the rest can still be spelled."""
        after = self._replace(unsent="").extended(token, 0.0, (), spaces)
        text, rest = after.unsent, after.forced
        if not rest:
            return text.startswith(self.forced)
        if not self.forced.startswith(text):
            return False
        if spaces:  # tokens are whole words
            return text == "\n" or rest[0].isspace()
        return rest[0] == "\ufffd" or rest[0].encode().startswith(after.partial)

    def forced_token(self, ids: Mapping[bytes, int], spaces: bool) -> int | None:
        """Return the id of the longest token that `fits_forced`. `ids` maps tokens' bytes to
        ids."""
        data = self.forced[:_MAX_TOKEN_CHARS].encode().removeprefix(self.partial)
        if self.drops_space and not data.startswith(b"\n"):
            data = b" " + data
        starts = (data[:size] for size in range(len(data), 0, -1))
        fitting = (ids[one] for one in starts if one in ids and self.fits_forced(one, spaces))
        return next(fitting, None)

    def sendable_length(self, stops: Sequence[str]) -> int:
        """Return how much of the unsent text cannot be the start of a stop string."""
        text = self.unsent
        for at in range(max(0, len(text) - max(map(len, stops), default=0)), len(text)):
            if any(stop.startswith(text[at:]) for stop in stops):
                return at
        return len(text)
