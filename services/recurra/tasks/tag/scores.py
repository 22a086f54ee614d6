"""A tagger's metrics: on the file's own words, and end to end from its raw text."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise

from recurra.kinds.entities import find_entities
from recurra.kinds.tokens import Token, spans_in
from recurra.metrics.base import Scores
from recurra.tasks.tag.sentence import Sentence, Starts, is_spaced

Tokens = Sequence[Token]


def f1(predicted: Iterable[Iterable[Hashable]], gold: Iterable[Iterable[Hashable]]) -> list[float]:
    """Return micro-averaged F1, precision and recall over the items of several texts, in
    percent."""
    ours, theirs = (
        Counter((number, item) for number, items in enumerate(side) for item in items)
        for side in (predicted, gold)
    )
    right, sizes = 100 * (ours & theirs).total(), (ours.total(), theirs.total())
    return [2 * right / (sum(sizes) or 1), *(right / (size or 1) for size in sizes)]


def entity_scores(predicted: Iterable[Sequence[str]], gold: Iterable[Sequence[str]]) -> Scores:
    """Return entity F1, precision and recall. An entity is right if its type and both ends are."""
    values = f1(map(find_entities, predicted), map(find_entities, gold))
    return dict(zip(("f1", "entity_precision", "entity_recall"), values, strict=True))


def paragraphs(sentences: Sequence[Sentence]) -> tuple[list[str], list[list[Token]]]:
    """Return each paragraph's raw text, with its sentences run on in one line, and its gold
    tokens."""
    joiner = " " * is_spaced([sentence.raw for sentence in sentences if sentence.raw])
    texts: list[list[str]] = []
    tokens: list[list[Token]] = []
    at = 0
    for words, labels, _, raw in sentences:
        if raw is None:
            continue
        if raw.starts == Starts.PARAGRAPH or not texts:
            texts.append([])
            tokens.append([])
            at = 0
        texts[-1].append(raw.text)
        tokens[-1] += [
            Token(word, at + start, at + end, label, 1.0, not index and bool(raw.starts))
            for index, (word, label, (start, end)) in enumerate(
                zip(words, labels, raw.spans, strict=True)
            )
        ]
        at += len(raw.text) + len(joiner)
    return list(map(joiner.join, texts)), tokens


def raw_scores(predicted: Sequence[Tokens], gold: Sequence[Tokens], entities: bool) -> Scores:
    """Score tokens predicted from raw text, by the rules of the CoNLL 2018 shared task.

    A label counts only on a correctly split word. A word must match in both its span and its form,
    which differ inside multiword tokens.
    """

    def score(items: Callable[[Tokens], Iterable[Hashable]]) -> float:
        return f1(map(items, predicted), map(items, gold))[0]

    def sentences(tokens: Tokens) -> Iterable[Hashable]:
        edges = [index for index, token in enumerate(tokens) if token.boundary]
        return [(tokens[a].start, tokens[b - 1].end) for a, b in pairwise([*edges, len(tokens)])]

    def labelled_words(tokens: Tokens) -> Iterable[Hashable]:
        return [(t.start, t.end, t.label, t.text.lower()) for t in tokens]

    scores: Scores = {
        "word_f1": score(lambda tokens: [(t.start, t.end, t.text.lower()) for t in tokens]),
        "sentence_f1": score(sentences),
        "raw_accuracy": score(labelled_words),
    }
    if entities:
        scores["raw_f1"] = score(lambda words: [(s.start, s.end, s.label) for s in spans_in(words)])
    return scores
