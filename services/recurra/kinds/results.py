"""What callers get from a model: a `Result` for a whole input, and `Update`s from a stream."""

from typing import Any, NamedTuple

from recurra.kinds.base import RESULT_KIND_OF, ResultKind
from recurra.kinds.passages import Passage
from recurra.kinds.tensors import Tensors
from recurra.kinds.tokens import TOKENS, Span, Token, spans_in
from recurra.kinds.utterances import Utterance
from recurra.kinds.verdicts import Verdict


class Result(NamedTuple):
    """The answer to one whole input.

    `items` holds all of it, whatever its kind. Of `tokens`, `passages`, `utterances`, `verdicts`
    and `tensors`, the one of that kind is the same list, and the others are empty.
    """

    items: list[Any]

    @property
    def tokens(self) -> list[Token]:
        """A tagger's labelled tokens."""
        return self._items_of(Token)

    @property
    def passages(self) -> list[Passage]:
        """The text that a model wrote, or the lines that it scored."""
        return self._items_of(Passage)

    @property
    def utterances(self) -> list[Utterance]:
        """What a speech recogniser heard."""
        return self._items_of(Utterance)

    @property
    def verdicts(self) -> list[Verdict]:
        """A classifier's answer, or none if the input was empty."""
        return self._items_of(Verdict)

    @property
    def tensors(self) -> list[Tensors]:
        """The outputs of a forecaster or an imported model."""
        return self._items_of(Tensors)

    def arrays(self) -> dict[str, Any]:
        """Return the last tensors, as NumPy arrays by name."""
        return self.tensors[-1].arrays() if self.tensors else {}

    @property
    def spans(self) -> list[Span]:
        """The entities that the tokens' labels mark."""
        return spans_in(self.tokens)

    @property
    def label(self) -> str | None:
        """The class, or None if the text had no words."""
        return self.verdicts[-1].label if self.verdicts else None

    @property
    def text(self) -> str:
        """The whole translation, caption, generated text or transcript."""
        return self._kind.text(self.items)

    @property
    def score(self) -> float:
        """The class's probability, the scored lines' total, or else the mean of the passages'
        scores or of the utterances' confidences."""
        return self._kind.score(self.items)

    def as_text(self) -> str:
        """Return the result as plain text, whatever its kind."""
        return self._kind.as_text(self.items)

    @property
    def _kind(self) -> ResultKind[Any]:
        return RESULT_KIND_OF[type(self.items[0])] if self.items else TOKENS

    def _items_of(self, item_type: type) -> list[Any]:
        return self.items if self.items and type(self.items[0]) is item_type else []


class Update(NamedTuple):
    """A stream's new results, as items of its model's kind, such as tokens or utterances."""

    final: list[Any]  # these follow the earlier finals, and never change
    provisional: list[Any]  # the whole current partial result, which follows the finals

    @property
    def text(self) -> str:
        """The text that the finals add to the output."""
        return Result(self.final).text

    @property
    def spans(self) -> list[Span]:
        """The entities among the finals. One update holds the whole of each."""
        return Result(self.final).spans


def standing_partial(last: list[Any], final: list[Any], new: list[Any] | None) -> list[Any]:
    """Return a stream's partial result after a reply.

    A busy server skips partial results, and `new` is then None. The `last` one still holds, unless
    the reply has finals.
    """
    if new is not None:
        return new
    return [] if final else last
