"""Each cell against its equations in NumPy, as trained and as served."""

import numpy as np
import onnx
import pytest
import torch

from fixtures.models import CELLS, MORE_CELLS
from recurra.export.from_torch import export_graph
from recurra.export.spec import GraphSpec
from recurra.nn.stack import RecurrentStack
from recurra.runtime.device import Device
from recurra.runtime.optimize.recurrent import optimize
from recurra.runtime.session import Graph


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def on_paper(cell, w, xs):
    """One sequence through one layer of 4."""
    h, c, line = np.zeros(4), np.zeros(4), np.zeros((3, xs.shape[1]))
    for x in xs:
        if cell == "delay":
            line = np.vstack([line[1:], x])
            yield np.tanh(w["weights.weight"] @ line.ravel() + w["weights.bias"])
            continue
        u, b = w["weight_hh_l0"], w["bias_hh_l0"]
        given, recalled = w["weight_ih_l0"] @ x + w["bias_ih_l0"], u @ h + b
        a = given + recalled
        if cell == "lstm":
            c = sigmoid(a[4:8]) * c + sigmoid(a[:4]) * np.tanh(a[8:12])
            h = sigmoid(a[12:]) * np.tanh(c)
        elif cell in ("gru", "gru_before"):
            r, z = sigmoid(a[:4]), sigmoid(a[4:8])
            n = np.tanh(
                given[8:] + (r * recalled[8:] if cell == "gru" else u[8:] @ (r * h) + b[8:])
            )
            h = (1 - z) * n + z * h
        elif cell == "residual":
            h = h + sigmoid(w["rate"]) * (np.tanh(a) - h)
        else:
            h = {"rnn": np.tanh(a), "logistic": sigmoid(a), "relu": np.maximum(a, 0)}[cell]
        yield h


class Step(torch.nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def forward(self, x, state):
        return self.stack.step(x, state)


@pytest.mark.parametrize("cell", CELLS + MORE_CELLS)
def test_every_form_of_a_cell_follows_its_equations(cell):
    torch.manual_seed(0)
    stack, x = RecurrentStack(cell, 3, 4, 1), torch.randn(9, 2, 3)
    weights = {k: v.double().numpy() for k, v in stack.layers[0].directions[0].state_dict().items()}
    wanted = np.array(
        [list(on_paper(cell, weights, row)) for row in x.transpose(0, 1).numpy()]
    ).swapaxes(0, 1)
    spec = GraphSpec(
        Step(stack),
        {"x": {0: "time", 1: "batch"}, "state": {0: "batch"}},
        ["y", "next_state"],
        lambda time, batch: (torch.randn(time, batch, 3), torch.rand(batch, stack.state_size)),
    )
    model = optimize(onnx.load_from_string(export_graph(spec)), one_step=True, int8=False)
    assert not {"LSTM", "GRU", "RNN"} & {node.op_type for node in model.graph.node}
    graph, state, steps = Graph(model, Device()), np.zeros((2, stack.state_size), np.float32), []
    for row in x.numpy():
        y, state = graph.run(spec.outputs, {"x": row[None], "state": state})
        steps.append(y[0])
    for got in (steps, stack.whole(x, torch.tensor([9, 9])).detach()):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
