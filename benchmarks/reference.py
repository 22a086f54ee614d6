"""The reference model: 20,000 words, embedding 128, 2 x LSTM 256, 17 labels, in int8.

Its weights are random, which changes no timing.
"""

import itertools
import random
import string

from recurra.store.store import Store

NAME = "reference"
WORDS = [
    "".join(p)
    for p in itertools.islice(itertools.product(string.ascii_lowercase, repeat=5), 20_000)
]


def text(count=200_000):
    """Return `count` words drawn by Zipf's law, as in real text."""
    weights = [1 / rank for rank in range(1, len(WORDS) + 1)]
    return random.Random(0).choices(WORDS, weights, k=count)


def publish(root):
    """Export the reference model into the store at `root` if it is missing, and return its
    bundle."""
    store = Store(root)
    if not store.versions(NAME):
        import torch

        from recurra.tasks.tag.data import Sentence
        from recurra.tasks.tag.recipe import TagRecipe
        from recurra.tasks.tag.training import TagTraining
        from recurra.training.bundle import export_bundle

        torch.manual_seed(0)
        recipe = TagRecipe(
            bidirectional=False, subwords=False, min_count=1, embedding=128, hidden=256, layers=2
        )
        data = [Sentence(WORDS, [f"L{number % 17}" for number in range(len(WORDS))])]
        bundle = export_bundle("tag", TagTraining(recipe, data, data), recipe)
        store.publish(NAME, bundle.with_manifest(int8=True))
    return store.read(*store.resolve(NAME))
