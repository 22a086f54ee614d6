"""Recurra beside its peers. `make bench` runs these; `docs/performance.md` reports them."""

import os

# NumPy counts the cores before this process is pinned to one, where its threads would then spin.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
