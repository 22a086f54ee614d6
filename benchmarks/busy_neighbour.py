"""Training's speed alone and beside one busy process, with a fixed number of threads and with ours.

Run `python -m benchmarks.busy_neighbour` on a quiet machine with two cores or more.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

THREADS = {
    "a thread a core": {"OMP_NUM_THREADS": str(os.cpu_count())},
    "Recurra's default": {},
}
# Small operations, so that threads meet often and sharing a core matters most.
RECIPE = "optimizer=adamw", "mixed_precision=false", "hidden=128", "batch_tokens=200", "epochs=99"
TIMED_EPOCHS = 2


def write_corpus(path):
    rng = random.Random(0)
    sentences = ([rng.randrange(2000) for _ in range(rng.randint(5, 25))] for _ in range(500))
    path.write_text("\n".join("".join(f"w{n}\tL{n % 9}\n" for n in one) for one in sentences))


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def epoch_seconds(corpus, variables):
    """Return the mean time of an epoch of `recurra train`, leaving out the first."""
    ours = {key: value for key, value in os.environ.items() if "OMP_" not in key} | variables
    with tempfile.TemporaryDirectory() as store:
        command = [sys.executable, "-m", "recurra.cli", "train", "tag", "--train", corpus]
        command += ["--name=m", "--device=cpu", f"--models={store}"]
        command += [f"--set={setting}" for setting in RECIPE]
        with running(command, env=ours, stderr=subprocess.PIPE, text=True) as process:
            ends = (time.perf_counter() for line in process.stderr if line.startswith("epoch "))
            first, *_, last = [next(ends) for _ in range(TIMED_EPOCHS + 1)]
    return (last - first) / TIMED_EPOCHS


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(corpus := Path(folder, "train.txt"))
        for busy in (False, True):
            with running([sys.executable, "-c", "while True: pass"]) if busy else nullcontext():
                for name, variables in THREADS.items():
                    seconds = epoch_seconds(corpus, variables)
                    where = "beside a busy process" if busy else "alone"
                    print(f"{where}, {name}: {seconds:.2f} s an epoch", flush=True)


if __name__ == "__main__":
    main()
