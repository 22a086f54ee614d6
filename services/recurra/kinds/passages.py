"""Text that a model writes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurra.kinds.base import Overlap, Progress, ResultKind
from recurra.kinds.objects import JsonObject, rounded
from recurra.kinds.tokens import BOUNDARY_NAMES, Boundary, Token, token_objects


class Alternative(NamedTuple):
    """One entry of an n-best list."""

    text: str
    score: float


class Passage(NamedTuple):
    """Text that a model wrote for one source sentence or prompt, or the next stretch of that text.
    Or a line that a language model scored."""

    text: str  # a sentence's first starts with the space or line breaks that go before it
    start: int  # of the source sentence
    end: int
    boundary: int  # a Boundary; NONE where it continues the passage before
    done: bool = False  # the sentence ends here, and the fields below are set
    score: float = 0.0  # log-probability; a translator normalises it for length
    cut_short: bool = False  # it reached the limit on length
    alternatives: tuple[Alternative, ...] = ()  # whole sentences, best first
    tokens: tuple[Token, ...] = ()  # of a scored line, each with its own log-probability


class _PassageKind(ResultKind[Passage]):
    streams_in_parts = True

    def output_size(self, finals: Sequence[Passage]) -> int:
        """Count code points, and 1 for the end of each sentence."""
        return sum([len(passage.text) + passage.done for passage in finals])

    def without_first(self, finals: list[Passage], size: int) -> list[Passage]:
        for index, passage in enumerate(finals):
            if not size:
                return finals[index:]
            if size < self.output_size([passage]):
                rest = passage._replace(text=passage.text[size:], boundary=Boundary.NONE)
                return [rest, *finals[index + 1 :]]
            size -= self.output_size([passage])
        return []

    def progress_after(self, progress: Progress, finals: Sequence[Passage]) -> Progress:
        done, text = progress.passages_done, progress.unfinished_text
        for passage in finals:
            done, text = (done + 1, "") if passage.done else (done, text + passage.text)
        return Progress(passages_done=done, unfinished_text=text)

    def trim(self, finals: list[Passage], overlap: Overlap) -> list[Passage]:
        if overlap.progress is None:
            return super().trim(finals, overlap)
        sentences, delivered = overlap.progress.passages_done, overlap.progress.unfinished_text
        kept = []
        for passage in finals:
            if sentences:
                sentences -= passage.done
            elif delivered:
                text = passage.text[len(delivered) :]
                delivered = "" if passage.done else delivered[len(passage.text) :]
                if text or passage.done:
                    kept.append(passage._replace(text=text, boundary=Boundary.NONE))
            else:
                kept.append(passage)
        overlap.progress = Progress(passages_done=sentences, unfinished_text=delivered)
        overlap.passed = not (sentences or delivered)
        return kept

    def text(self, items: Sequence[Passage]) -> str:
        return "".join([passage.text for passage in items])

    as_text = text

    def score(self, items: Sequence[Passage]) -> float:
        """Return the total of scored lines, or the mean of written sentences."""
        total = sum([passage.score for passage in items])
        return total if items[0].tokens else total / len(items)

    def as_object(self, items: Sequence[Passage], labels: Sequence[str]) -> JsonObject:
        if scored := [token for passage in items for token in passage.tokens]:
            total = round(self.score(items), 4)
            return {"text": self.text(items), "score": total, "tokens": token_objects(scored)}
        passages = [rounded(one) | {"boundary": BOUNDARY_NAMES[one.boundary]} for one in items]
        for passage in passages:
            del passage["tokens"]
        ended = [passage for passage in items if passage.done]
        score = round(self.score(ended), 4) if ended else None
        return {"text": self.text(items), "score": score, "passages": passages}

    def stream_objects(
        self, items: Sequence[Passage], labels: Sequence[str], final: bool
    ) -> list[JsonObject]:
        """Give one object for written text, and one for each scored line."""
        if items and not items[0].tokens:
            return [self.as_object(items, labels)]
        return super().stream_objects(items, labels, final)

    def as_lines(self, finals: Sequence[Passage]) -> str:
        return "".join(
            f"{one.score:.4f}\t{one.text}\n" if one.tokens else one.text + "\n" * one.done
            for one in finals
        )

    def as_running_text(self, finals: Sequence[Passage], started: bool) -> str:
        return self.text(finals)

    def warnings(self, items: Sequence[Passage]) -> Iterator[tuple[int, str]]:
        for passage in items:
            if passage.cut_short:
                yield passage.start, "the output reached its limit and is cut short"
            if passage.boundary == Boundary.FORCED and not passage.tokens:
                yield passage.start, "a long sentence was translated in parts"


PASSAGES = _PassageKind("passages", Passage)
