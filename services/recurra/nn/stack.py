"""Stacked recurrent layers. PyTorch's fused kernels train them; each exports as one ONNX node.

PyTorch's own exporter freezes a recurrent layer at the example's length, so under export a layer
emits the native node itself. `recurra.export.verify` holds the two forms to the same numbers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from recurra.nn import cells

# Later opsets may miss the CUDA kernels of the recurrent nodes.
OPSET = 18


@dataclass(frozen=True)
class _Cell:
    """How to build a kind of cell in PyTorch, and the ONNX node that it exports as."""

    module: Callable[[int, int], nn.Module]
    operator: str
    gate_order: tuple[int, ...]  # PyTorch's gates, in the order that ONNX wants them
    state_parts: int  # 2 for an LSTM's hidden and cell states
    attributes: dict[str, int]
    activation: str = ""  # unless it is the operator's usual one


_CELLS = {
    "lstm": _Cell(nn.LSTM, "LSTM", (0, 3, 1, 2), 2, {}),
    "gru": _Cell(nn.GRU, "GRU", (1, 0, 2), 1, {"linear_before_reset": 1}),
    "gru_before": _Cell(cells.ResetBefore, "GRU", (1, 0, 2), 1, {}),
    "residual": _Cell(cells.Residual, "GRU", (1, 0, 2), 1, {"linear_before_reset": 1}),
    "rnn": _Cell(nn.RNN, "RNN", (0,), 1, {}),
    "logistic": _Cell(cells.Logistic, "RNN", (0,), 1, {}, "Sigmoid"),
    "relu": _Cell(partial(nn.RNN, nonlinearity="relu"), "RNN", (0,), 1, {}, "Relu"),
}


class _Layer(nn.Module):
    """One layer, in one direction or both."""

    def __init__(
        self, cell: str, inputs: int, hidden: int, directions: int, forget_bias: float, taps: int
    ) -> None:
        super().__init__()
        self.cell, self.is_node = cell, cell != "delay"
        make = _CELLS[cell].module if self.is_node else partial(cells.Delay, taps=taps)
        self.directions: Any = nn.ModuleList(make(inputs, hidden) for _ in range(directions))
        self.state_sizes = (
            [hidden] * _CELLS[cell].state_parts if self.is_node else [(taps - 1) * inputs]
        )
        if cell == "lstm":
            for name, bias in self.directions.named_parameters():
                if "bias" in name:
                    bias.data[hidden : 2 * hidden] = forget_bias if "_ih_" in name else 0
                    # A cell that keeps more must take in less, or it soon saturates.
                    bias.data[:hidden] -= max(0, forget_bias - 1) * ("_ih_" in name)

    def step(
        self, x: Tensor, state: list[Tensor], lengths: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Run forwards from `state`, and return the outputs and the next state."""
        # x: [time, batch, inputs]; each part of the state: [1, batch, hidden]
        if self.is_node and torch.onnx.is_in_onnx_export():
            y, *state = self._node(x, lengths, state)
            return y.squeeze(1), state
        parts = [part.contiguous() for part in state]
        packed = x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False)
        y, last = self.directions[0](packed, tuple(parts) if len(parts) > 1 else parts[0])
        y = y if lengths is None else pad_packed_sequence(y, total_length=len(x))[0]
        return y, list(last) if isinstance(last, tuple) else [last]

    def whole(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Run padded sequences from a zero state, and concatenate the directions' outputs."""
        if self.is_node and torch.onnx.is_in_onnx_export():
            return self._node(x, lengths, [])[0].transpose(1, 2).flatten(2)
        outputs = [self.directions[0](x)[0]]
        if len(self.directions) == 2:
            # Each row is reversed within its own length, so that padding stays at the end and
            # never reaches the state. This is twice as fast as packed sequences.
            outputs.append(
                _reverse_within_lengths(
                    self.directions[1](_reverse_within_lengths(x, lengths))[0], lengths
                )
            )
        return torch.cat(outputs, -1)

    def _node(self, x: Tensor, lengths: Tensor | None, state: list[Tensor]) -> list[Tensor]:
        directions = [(one, "l0") for one in self.directions]
        return recurrent_node(self.cell, directions, x, lengths, state)


def recurrent_node(
    cell_name: str,
    directions: Sequence[tuple[nn.RNNBase, str]],
    x: Tensor,
    lengths: Tensor | None,
    state: Sequence[Tensor],
) -> list[Tensor]:
    """Emit the ONNX node of one recurrent layer during export, and return its outputs.

    Each direction is a module, with the suffix of that direction's parameter names, such as "l0".
    """
    cell, first = _CELLS[cell_name], directions[0][0]
    time, batch, hidden = x.shape[0], x.shape[1], first.hidden_size

    def weights(name: str) -> Tensor:  # [directions, gates * hidden, ...]
        stacked = torch.stack(
            [
                one.as_gru(name)
                if isinstance(one, cells.Residual)
                else getattr(one, f"{name}_{suffix}")
                for one, suffix in directions
            ]
        )
        return torch.cat([stacked[:, i * hidden : (i + 1) * hidden] for i in cell.gate_order], 1)

    bias = torch.cat([weights("bias_ih"), weights("bias_hh")], 1) if first.bias else None
    outputs = torch.onnx.ops.symbolic_multi_out(
        cell.operator,
        [x, weights("weight_ih"), weights("weight_hh"), bias, lengths, *state],
        {
            "hidden_size": hidden,
            "direction": "bidirectional" if len(directions) == 2 else "forward",
            **cell.attributes,
            **({"activations": [cell.activation] * len(directions)} if cell.activation else {}),
        },
        dtypes=[x.dtype] * (1 + len(state)),
        shapes=[[time, len(directions), batch, hidden], *(part.shape for part in state)],
        version=OPSET,
    )
    return list(outputs)


def _reverse_within_lengths(x: Tensor, lengths: Tensor) -> Tensor:
    time, batch, width = x.shape
    steps = torch.arange(time, device=x.device)[:, None]
    source = torch.where(steps < lengths, lengths - 1 - steps, steps)
    if torch.onnx.is_in_onnx_export():
        return x.gather(0, source[:, :, None].expand(time, batch, width))
    rows = source * batch + torch.arange(batch, device=x.device)
    return x.reshape(-1, width).index_select(0, rows.flatten()).view(time, batch, width)


class RecurrentStack(nn.Module):
    """Layers of one kind of cell, time-major, with dropout between them."""

    def __init__(
        self,
        cell: str,
        inputs: int,
        hidden: int,
        layers: int,
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
        forget_bias: float = 1.0,
        taps: int = 3,
    ) -> None:
        super().__init__()
        directions = 2 if bidirectional else 1
        self.outputs = hidden * directions
        self.dropout = nn.Dropout(dropout)
        stack = [
            _Layer(cell, self.outputs if depth else inputs, hidden, directions, forget_bias, taps)
            for depth in range(layers)
        ]
        self.layers: Any = nn.ModuleList(stack)
        self._state_sizes = [size for layer in stack for size in layer.state_sizes]
        self.state_size: int = sum(self._state_sizes)

    def step(
        self, x: Tensor, state: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run a unidirectional stack from `state`, and return the outputs and the next state.

        `state` is [batch, state_size], and zeros at the start. With `lengths`, each row stops at
        its own.
        """
        parts = list(torch.split(state[None], self._state_sizes, -1))
        count = len(self.layers[0].state_sizes)
        next_state: list[Tensor] = []
        for depth, layer in enumerate(self.layers):
            layer_state = parts[depth * count : (depth + 1) * count]
            x, layer_state = layer.step(self.dropout(x) if depth else x, layer_state, lengths)
            next_state += layer_state
        return x, torch.cat(next_state, -1).squeeze(0)

    def whole(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Run padded sequences from their start. Outputs past a row's length are zero."""
        y = self.each_layer(x, lengths)[-1]
        if self.layers[0].is_node and torch.onnx.is_in_onnx_export():
            return y
        return y * (torch.arange(y.shape[0], device=y.device)[:, None] < lengths)[..., None]

    def each_layer(self, x: Tensor, lengths: Tensor) -> list[Tensor]:
        """Return every layer's outputs for padded sequences, with the forward direction first.

        Outputs past a row's length are undefined.
        """
        outputs: list[Tensor] = []
        for layer in self.layers:
            outputs.append(layer.whole(self.dropout(outputs[-1]) if outputs else x, lengths))
        return outputs
