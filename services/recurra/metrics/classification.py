"""Accuracy and macro F1 of predicted classes."""

from collections import Counter
from collections.abc import Sequence

from recurra.kinds.results import Result
from recurra.metrics.base import Metric, Scores

ACCURACY = Metric("accuracy", higher_is_better=True)
NODE_ACCURACY = Metric("node_accuracy", higher_is_better=True)
F1 = Metric("f1", higher_is_better=True)


def label_key(label: str) -> str:
    """Return the form in which labels are compared: case-folded, so "Spam" equals "spam".

    A single letter may be a code whose case matters, so it is left alone.
    """
    return label.casefold() if len(label) > 1 else label


def classification_scores(predictions: Sequence[str], references: Sequence[str]) -> Scores:
    """Return accuracy, and F1 averaged over the references' classes, both in percent."""
    got, wanted = list(map(label_key, predictions)), list(map(label_key, references))
    correct = Counter(a for a, b in zip(got, wanted, strict=True) if a == b)
    predicted, support = Counter(got), Counter(wanted)
    f1 = [2 * correct[label] / (predicted[label] + support[label]) for label in support]
    return {
        ACCURACY.name: 100 * correct.total() / len(wanted),
        F1.name: 100 * sum(f1) / len(f1),
        "examples": len(wanted),
    }


def score_results(results: Sequence[Result], references: Sequence[str]) -> Scores:
    """Score the top class of each result. A result with no verdict counts as wrong."""
    return classification_scores([result.label or "" for result in results], references)
