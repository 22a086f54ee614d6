"""Preparing public corpora for the benchmarks and for training the starters."""
