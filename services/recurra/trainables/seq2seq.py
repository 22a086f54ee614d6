"""What translators and captioners share in training: a decoder, its loss, and greedy search."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recurra.nn.attention import PADDING, Memory
from recurra.nn.decoder import Decoder
from recurra.nn.losses import head_loss
from recurra.recipes.text import DecoderRecipe
from recurra.text.subwords import END, UNKNOWN

PAD = -1


def make_decoder(recipe: DecoderRecipe, size: int) -> Decoder:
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


def memory_of(seen: Sequence[Tensor], lengths: Tensor) -> Memory | None:
    """From any keys and values that an encoder gave: [time, batch, heads, head_width]."""
    if not seen:
        return None
    padding = (torch.arange(len(seen[0]), device=lengths.device) >= lengths[:, None]) * PADDING
    keys, values = seen[0].permute(1, 2, 3, 0), seen[1].permute(1, 2, 0, 3)
    return Memory(keys.contiguous(), values.contiguous(), padding[:, None, None])


def padded(rows: Sequence[Any], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids [time, batch], and their lengths."""
    ids = pad_sequence([torch.as_tensor(row) for row in rows], padding_value=PAD).to(device)
    return ids, (ids != PAD).sum(0)


def token_dropout(ids: Tensor, share: float) -> Tensor:
    hidden = torch.rand(ids.shape, device=ids.device) < share
    return torch.where((hidden & (ids != END)) | (ids == PAD), UNKNOWN, ids)


def target_loss(
    decoder: Decoder, state: Tensor, memory: Memory | None, targets: Tensor, recipe: DecoderRecipe
) -> Tensor:
    """`targets` are padded, and each has END last."""
    before = torch.cat([torch.full_like(targets[:1], END), targets[:-1]])
    y, _ = decoder(token_dropout(before, recipe.piece_dropout), state, memory)
    real = (targets.flatten() != PAD).nonzero().squeeze(1)
    y, targets = y.flatten(0, 1).index_select(0, real), targets.flatten()[real]
    return head_loss(y, decoder.head.weight, decoder.head.bias, targets, recipe.label_smoothing)


def greedy(decoder: Decoder, state: Tensor, memory: Memory | None, limit: int) -> list[list[int]]:
    steps = [torch.full((len(state),), END, device=state.device)]
    going = torch.ones_like(steps[0], dtype=torch.bool)
    while going.any() and len(steps) < limit:
        y, state = decoder(steps[-1][None], state, memory)
        steps.append(torch.where(going, decoder.head(y[0]).argmax(-1), END))
        going = steps[-1] != END
    return torch.stack(steps, 1).tolist()
