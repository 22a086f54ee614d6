"""Splits Tatoeba's English-Chinese pairs for the `en-zh` starter, in simplified script.

    python -m benchmarks.data.tatoeba cmn.txt FOLDER

The split is by the English side, since a sentence may have several translations.
"""

import random
import re
import sys
from pathlib import Path

from opencc import OpenCC

from recurra.tasks.translate import data
from recurra.tasks.translate.recipe import TranslateRecipe

TEST_PAIRS, DEV_PAIRS = 1000, 500


def split(source, folder):
    simplify, groups = OpenCC("t2s").convert, {}
    for english, chinese in data.read_examples(source, TranslateRecipe(), training=True):
        key = re.sub(r"[^a-z0-9]", "", english.lower())
        groups.setdefault(key, []).append(f"{english}\t{simplify(chinese)}\n")
    shuffled = random.Random(0).sample(list(groups.values()), len(groups))
    held = TEST_PAIRS + DEV_PAIRS
    parts = {
        "test": [group[0] for group in shuffled[:TEST_PAIRS]],
        "dev": [group[0] for group in shuffled[TEST_PAIRS:held]],
        "train": [row for group in shuffled[held:] for row in dict.fromkeys(group)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in parts.items():
        (folder / f"{name}.tsv").write_text("".join(rows), "utf-8")


if __name__ == "__main__":
    split(sys.argv[1], Path(sys.argv[2]))
