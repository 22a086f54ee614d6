"""Metrics of the probability that a model gives to the reference text."""

from recurra.metrics.base import Metric

CROSS_ENTROPY = Metric("cross_entropy", higher_is_better=False)  # in nats a token
PERPLEXITY = Metric("perplexity", higher_is_better=False)
WORD_PROBABILITY = Metric("word_probability", higher_is_better=True)  # geometric mean, in percent
