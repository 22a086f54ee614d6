"""Embeddings of items that have a fixed number of features, and pretrained initialisation."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from recurra.nn.stack import OPSET


class SummedEmbedding(nn.Embedding):
    """Embeds an item as the sum of its features' embeddings."""

    def forward(self, input: Tensor) -> Tensor:
        # [time, batch, features] -> [time, batch, embedding]
        if input.shape[2] == 1:
            return super().forward(input.squeeze(2))
        if not torch.onnx.is_in_onnx_export():
            return super().forward(input).sum(2)
        # ReduceSum adds in an order that depends on the batch's shape, which would let batch
        # mates change a result. Sum adds its inputs in turn.
        parts = torch.split(super().forward(input.permute(2, 0, 1)), 1)
        total = torch.onnx.ops.symbolic(
            "Sum", parts, dtype=parts[0].dtype, shape=parts[0].shape, version=OPSET
        )
        return total.squeeze(0)


class OneHot(nn.Module):
    """Encodes an item as a vector with 1 for each of its features, and 0 elsewhere."""

    zero: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.num_embeddings = self.embedding_dim = size
        self.register_buffer("zero", torch.zeros(()), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        zeros = self.zero.expand(input.shape[0], input.shape[1], self.embedding_dim)
        return zeros.scatter(2, input.long(), 1.0)


class _PretrainedOffset(nn.Module):
    """Parametrises a table as fixed `given` vectors plus a learned offset in the `free` rows.

    Weight decay then pulls towards the pretrained vectors, and not towards zero.
    """

    def __init__(self, given: Tensor, free: Tensor) -> None:
        super().__init__()
        self.given, self.free = (nn.Parameter(t, requires_grad=False) for t in (given, free))

    def forward(self, learned: Tensor) -> Tensor:
        return self.given + learned * self.free


def init_from_vectors(table: nn.Embedding, rows: list[int], vectors: Tensor, frozen: bool) -> None:
    """Set `rows` of `table` to pretrained vectors, all scaled by one factor to the table's scale.

    `frozen` fixes those rows. The other rows are always trained.
    """
    given, free = torch.zeros_like(table.weight), torch.ones(table.num_embeddings, 1)
    if rows:
        given[rows] = vectors * (table.weight.detach().std() / vectors.std().clamp(min=1e-12))
        table.weight.data[rows], free[rows] = 0, float(not frozen)
    parametrize.register_parametrization(table, "weight", _PretrainedOffset(given, free))
