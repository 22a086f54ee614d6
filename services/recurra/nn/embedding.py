"""An embedding for items that are each a fixed number of features."""

import torch
from torch import Tensor, nn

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
