"""Training code that translators and captioners share: the decoder, its loss and greedy search."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recurra.nn.attention import PADDING, Memory
from recurra.nn.decoder import Decoder
from recurra.nn.losses import head_loss
from recurra.recipes.text import DecoderRecipe
from recurra.text.subwords import END, TARGET_FILE, UNKNOWN, Vocabulary

PAD = -1


def target_vocabulary(
    recipe: DecoderRecipe, texts: Sequence[str], base: Mapping[str, bytes] | None
) -> Vocabulary:
    """Train the decoder's vocabulary on `texts`, or load that of the model to fine-tune."""
    if base:
        return Vocabulary(base[TARGET_FILE])
    size, characters = recipe.target_pieces, recipe.target_characters
    return Vocabulary.fit(texts, size, normalise=False, characters=characters)


def make_decoder(recipe: DecoderRecipe, size: int) -> Decoder:
    """Build the recipe's decoder, for a vocabulary of `size` subwords."""
    return Decoder(
        size,
        cell=recipe.cell,
        embedding=recipe.embedding,
        width=recipe.hidden,
        layers=recipe.decoder_layers,
        heads=recipe.heads if recipe.attention else 0,
        dropout=recipe.dropout,
        tied=recipe.tied_embeddings,
        one_hot=recipe.one_hot,
    )


def memory_of(keys_and_values: Sequence[Tensor], lengths: Tensor) -> Memory | None:
    """Build attention memory from an encoder's keys and values, [time, batch, heads, head_width].

    Returns None for a model without attention, whose encoder gives neither.
    """
    if not keys_and_values:
        return None
    padding = (
        torch.arange(len(keys_and_values[0]), device=lengths.device) >= lengths[:, None]
    ) * PADDING
    keys, values = keys_and_values[0].permute(1, 2, 3, 0), keys_and_values[1].permute(1, 2, 0, 3)
    return Memory(keys.contiguous(), values.contiguous(), padding[:, None, None])


def padded(
    rows: Sequence[Sequence[int] | NDArray[np.int64]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Pad sequences of ids with `PAD`. Returns the ids, [time, batch], and their lengths."""
    ids = pad_sequence([torch.as_tensor(row) for row in rows], padding_value=PAD).to(device)
    return ids, (ids != PAD).sum(0)


def token_dropout(ids: Tensor, rate: float) -> Tensor:
    """Replace each id but `END` with `UNKNOWN` with probability `rate`, and all padding too."""
    dropped = torch.rand(ids.shape, device=ids.device) < rate
    return torch.where((dropped & (ids != END)) | (ids == PAD), UNKNOWN, ids)


def target_loss(
    decoder: Decoder, state: Tensor, memory: Memory | None, targets: Tensor, recipe: DecoderRecipe
) -> Tensor:
    """Return the decoder's loss under teacher forcing. Each padded target ends with `END`."""
    previous = torch.cat([torch.full_like(targets[:1], END), targets[:-1]])
    y, _ = decoder(token_dropout(previous, recipe.piece_dropout), state, memory)
    unpadded = (targets.flatten() != PAD).nonzero().squeeze(1)
    y, targets = y.flatten(0, 1).index_select(0, unpadded), targets.flatten()[unpadded]
    return head_loss(y, decoder.head.weight, decoder.head.bias, targets, recipe.label_smoothing)


def greedy(decoder: Decoder, state: Tensor, memory: Memory | None, limit: int) -> list[list[int]]:
    """Decode a batch greedily. Each result starts with `END`, and has at most `limit` ids."""
    steps = [torch.full((len(state),), END, device=state.device)]
    unfinished = torch.ones_like(steps[0], dtype=torch.bool)
    while unfinished.any() and len(steps) < limit:
        y, state = decoder(steps[-1][None], state, memory)
        steps.append(torch.where(unfinished, decoder.head(y[0]).argmax(-1), END))
        unfinished = steps[-1] != END
    return torch.stack(steps, 1).tolist()
