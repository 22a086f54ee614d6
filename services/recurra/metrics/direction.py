"""Which way each metric improves. Whatever compares two scores takes the direction from here."""

import math

# The metrics that decide something: the first score of each task's `evaluate`, which decides
# whether int8 is served, and each `dev_score`, which chooses the epoch and stops a run early.
HIGHER_IS_BETTER = {
    "accuracy": True,
    "bleu": True,
    "cross_entropy": False,
    "f1": True,
    "mse": False,
    "node_accuracy": True,
    "perplexity": False,
    "wer": False,
    "word_probability": True,
}


def improvement(before: float, after: float, *, higher_is_better: bool) -> float:
    """How much better `after` is than `before`: negative if it is worse, and -inf if it is NaN or
    infinite. Any finite score improves on one that is not."""
    if not math.isfinite(after):
        return -math.inf
    if not math.isfinite(before):
        return math.inf
    return after - before if higher_is_better else before - after
