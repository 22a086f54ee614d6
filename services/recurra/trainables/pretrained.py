"""Starting a network's embedding from a file of word vectors."""

from collections.abc import Callable, Container, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from recurra.core.errors import BadInput
from recurra.io.vectors import read_vectors
from recurra.nn.embedding import start_from
from recurra.recipes.text import TextRecipe

Found = dict[str, NDArray[np.float32]]


def find(source: str, wanted: Container[str], key: Callable[[str], str], more: int = 0) -> Found:
    """The vectors of the wanted keys, and of the first `more` others. Files list the commonest
    words first, so of two words with one key the first counts."""
    found: Found = {}
    others = 0
    for word, values in read_vectors(source):
        name = key(word)
        if name not in found and (name in wanted or others < more):
            found[name] = np.array(values(), np.float32)
            others += name not in wanted
    if len(found) == others:
        raise BadInput(f"no word of the training file has a vector in {source}")
    return found


def start(table: nn.Embedding, by_row: Mapping[int, NDArray[np.float32]], frozen: bool) -> str:
    """Gives a clause for the run's summary."""
    start_from(table, list(by_row), torch.tensor(np.array(list(by_row.values()))), frozen)
    return f"; {len(by_row):,} words start from their vectors" if by_row else ""


def start_words(
    table: nn.Embedding, ids: Mapping[str, int], source: str, recipe: TextRecipe, tuning: bool
) -> str:
    """For a vocabulary that keeps letter case. A word with no vector takes its lower case's. In
    fine-tuning, the base's weights hold the vectors."""
    if not source:
        return ""
    found = {} if tuning else find(source, {*ids, *map(str.lower, ids)}, str)
    choices = ((row, found.get(word, found.get(word.lower()))) for word, row in ids.items())
    by_row = {row: vector for row, vector in choices if vector is not None}
    return start(table, by_row, recipe.freeze_vectors)
