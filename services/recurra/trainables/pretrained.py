"""Initialises a network's embedding from a file of pretrained word vectors."""

from collections.abc import Callable, Container, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from recurra.core.errors import BadInput
from recurra.io.vectors import read_vectors
from recurra.nn.embedding import init_from_vectors
from recurra.recipes.text import TextRecipe

Vectors = dict[str, NDArray[np.float32]]


def load_vectors(
    source: str, wanted: Container[str], key: Callable[[str], str], extra: int = 0
) -> Vectors:
    """Read the vectors whose `key(word)` is `wanted`, and the first `extra` others, by key.

    Files list the commonest words first, so of two words with the same key the first is kept.
    """
    found: Vectors = {}
    others = 0
    for word, values in read_vectors(source):
        name = key(word)
        if name not in found and (name in wanted or others < extra):
            found[name] = np.array(values(), np.float32)
            others += name not in wanted
    if len(found) == others:
        raise BadInput(f"no word of the training file has a vector in {source}")
    return found


def init_embedding(
    table: nn.Embedding, by_row: Mapping[int, NDArray[np.float32]], frozen: bool
) -> str:
    """Set rows of `table` to pretrained vectors, and return a clause for the run's summary."""
    init_from_vectors(table, list(by_row), torch.tensor(np.array(list(by_row.values()))), frozen)
    return f"; {len(by_row):,} words start from their vectors" if by_row else ""


def init_word_embedding(
    table: nn.Embedding, ids: Mapping[str, int], source: str, recipe: TextRecipe, fine_tuning: bool
) -> str:
    """Initialise a case-sensitive vocabulary's embedding from the vector file `source`, if any.

    Returns a clause for the run's summary. A word with no vector takes that of its lower-case form.
    In fine-tuning the file is not read, since the base model's weights hold the vectors.
    """
    if not source:
        return ""
    found = {} if fine_tuning else load_vectors(source, {*ids, *map(str.lower, ids)}, str)
    choices = ((row, found.get(word, found.get(word.lower()))) for word, row in ids.items())
    by_row = {row: vector for row, vector in choices if vector is not None}
    return init_embedding(table, by_row, recipe.freeze_vectors)
