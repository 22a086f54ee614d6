"""Embeddings for items that are each a fixed number of features, and starting from vectors."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from recurra.nn.stack import OPSET


class SummedEmbedding(nn.Embedding):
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
    """1 for each feature of the item, and 0 for the others."""

    zero: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.num_embeddings = self.embedding_dim = size
        self.register_buffer("zero", torch.zeros(()), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        zeros = self.zero.expand(input.shape[0], input.shape[1], self.embedding_dim)
        return zeros.scatter(2, input.long(), 1.0)


class _Given(nn.Module):
    """What is learned is added to the given vectors, so weight decay pulls towards them."""

    def __init__(self, given: Tensor, free: Tensor) -> None:
        super().__init__()
        self.given, self.free = (nn.Parameter(t, requires_grad=False) for t in (given, free))

    def forward(self, learned: Tensor) -> Tensor:
        return self.given + learned * self.free


def start_from(table: nn.Embedding, rows: list[int], vectors: Tensor, frozen: bool) -> None:
    """Give some rows their vectors, all scaled by one factor to the table's size. The other rows
    are learned, frozen or not."""
    given, free = torch.zeros_like(table.weight), torch.ones(table.num_embeddings, 1)
    if rows:
        given[rows] = vectors * (table.weight.detach().std() / vectors.std().clamp(min=1e-12))
        table.weight.data[rows], free[rows] = 0, float(not frozen)
    parametrize.register_parametrization(table, "weight", _Given(given, free))
