"""Training any task: from a user's files to a published model."""

import os

# By default an OpenMP thread spins for milliseconds while it waits for the others, and on a shared
# core that keeps them from running. Ours spin for about as long as waking takes, and then sleep.
# OpenMP reads this when torch loads it, so every command imports this package before torch.
if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="1000")
