"""Translation against Joey NMT on one core, at equal size and output length.

Both have random weights, 8,000 subwords a language, embeddings of 256 and layers of 512. Every
source and every output is 15 subwords long.
"""

import json
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import torch

from benchmarks import reference
from benchmarks.processes import CLIENT_CORE, SERVER_CORE, on_core, pin, recurra_server
from benchmarks.rounds import medians, run_async
from recurra.api.jobs import Watcher
from recurra.client import AsyncClient, Decoding, load
from recurra.store.store import Store
from recurra.tasks.translate.data import Pair
from recurra.tasks.translate.recipe import TranslateRecipe
from recurra.tasks.translate.training import TranslateTraining
from recurra.text.subwords import END
from recurra.training.bundle import export_bundle
from recurra.training.group import Group
from recurra.training.loop import fit

PIECES, LENGTH, BEAM, IN_FLIGHT, TRAINING_BATCH = 8000, 15, 5, 64, 128
RECIPE = TranslateRecipe(
    source_pieces=PIECES,
    target_pieces=PIECES,
    hidden=512,
    tied_embeddings=False,  # as in Joey
    batch_tokens=TRAINING_BATCH * LENGTH,
    piece_splitting=0,
    keep_weights=False,
)


def sized_translator():
    """Return an untrained translator, and sentences that are all `LENGTH` subwords long."""
    rng, words = random.Random(0), reference.WORDS[:6700]
    lines = [" ".join(rng.choices(words, k=LENGTH - 1)) for _ in range(8000)]
    pairs = [Pair(line, line) for line in lines]
    trainable = TranslateTraining(RECIPE, pairs, pairs[:1])
    assert {len(trainable.source.encode(line)) + 1 for line in lines} == {LENGTH}
    assert trainable.target.size > 0.99 * PIECES
    return trainable, lines


def _joey(options, job, batch):
    script = Path(__file__).parent / "peers/joey_translator.py"
    command = [options.peers / "joey/bin/python", script, job, PIECES, LENGTH, BEAM, batch]
    return json.loads(subprocess.check_output(on_core(SERVER_CORE, *command)))


def _served(address, lines, seconds):
    async def rate(count):
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(AsyncClient(address))

            async def translate(texts, _):
                result = await client.predict(
                    "translator", texts[0], decoding=Decoding(BEAM, 0, LENGTH)
                )
                assert result.passages[0].cut_short

            pieces = [([line], True) for line in lines]
            return (await load.measure([translate] * count, pieces, seconds)).items_per_s

    return {"one at a time": run_async(rate(1)), f"{IN_FLIGHT} at once": run_async(rate(IN_FLIGHT))}


class _Stopwatch(Watcher):
    """Records the time of each training step, and ends the loop after a few."""

    def __init__(self):
        self.times = []

    def advanced(self, done, loss):
        self.times.append(time.perf_counter())
        if len(self.times) == 6:
            raise StopIteration


def _trained(trainable):
    watch = _Stopwatch()
    pin(SERVER_CORE)
    with tempfile.TemporaryDirectory() as folder, suppress(StopIteration):
        fit(trainable, RECIPE, Group(torch.device("cpu")), Path(folder, "checkpoint"), watch)
    pin(CLIENT_CORE)
    steps = [b - a for a, b in zip(watch.times, watch.times[1:], strict=False)]
    return {"tokens a second": TRAINING_BATCH * LENGTH / statistics.median(steps)}


def run(options):
    """Compare the speed of beam search and of training with Joey NMT's."""
    torch.set_num_threads(1)
    trainable, lines = sized_translator()
    size = {"million parameters": sum(p.numel() for p in trainable.network.parameters()) / 1e6}
    with tempfile.TemporaryDirectory() as store:
        trainable.network.decoder.head.bias.data[END] = -100  # no output ends early
        bundle = export_bundle("translate", trainable, RECIPE)
        Store(store).publish("translator", bundle.with_manifest(int8=True))
        with recurra_server(store) as (address, _):
            serving = medians(
                options.rounds,
                {
                    "Joey NMT": lambda: _joey(options, "search", IN_FLIGHT),
                    "Recurra, Predict": lambda: size | _served(address, lines, options.seconds),
                },
            )
    training = medians(
        options.rounds,
        {
            "Joey NMT": lambda: _joey(options, "train", TRAINING_BATCH),
            "Recurra": lambda: size | _trained(trainable),
        },
    )
    return {"Beam of 5, sentences a second": serving, "Training": training}
