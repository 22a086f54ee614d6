"""Each cell against its equations in NumPy, as trained and as served, and the learning methods."""

import numpy as np
import onnx
import pytest
import torch

from fixtures.models import CELLS, MORE_CELLS
from recurra.api.jobs import Watcher
from recurra.core.errors import TrainingFailed
from recurra.export.from_torch import export_graph
from recurra.export.spec import GraphSpec
from recurra.nn import rtrl
from recurra.nn.stack import RecurrentStack
from recurra.recipes.base import Recipe
from recurra.runtime.device import Device
from recurra.runtime.optimize.recurrent import optimize
from recurra.runtime.session import Graph
from recurra.training.group import Group
from recurra.training.loop import fit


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


@pytest.mark.parametrize("cell", rtrl.CELLS)
def test_rtrl_in_pieces_gives_the_gradient_of_full_backpropagation(cell):
    torch.manual_seed(0)
    stack, x, goal = (
        RecurrentStack(cell, 3, 5, 1).double(),
        torch.randn(60, 2, 3).double(),
        torch.randn(60, 2, 5),
    )
    ((stack.whole(x, torch.tensor([60, 60])) - goal) ** 2).sum().backward()
    wanted = [parameter.grad for parameter in stack.parameters()]
    stack.zero_grad()
    h, sensitivity = torch.zeros(2, 5).double(), torch.zeros(2, 5, 45).double()
    for part, aim in zip(x.split(7), goal.split(7), strict=True):
        y, sensitivity = rtrl.run(
            cell, rtrl.joined_weights(stack.layers[0].directions[0]), part, h, sensitivity
        )
        ((y - aim) ** 2).sum().backward()
        h = y[-1].detach()
    assert sensitivity.grad_fn is None
    torch.testing.assert_close([one.grad for one in stack.parameters()], wanted, atol=1e-10, rtol=0)


class Slope:
    """Its loss has the gradient `slope`, whatever its one matrix holds."""

    higher_is_better = True

    def __init__(self, slope, finite_steps=99):
        self.network, self._slope, self._left = (
            torch.nn.Linear(2, 1, bias=False),
            torch.tensor(slope),
            finite_steps,
        )
        self.network.weight.data = torch.tensor([[2.0, -3.0]])

    def batches(self, rng):
        return [[0]]

    def loss(self, batch, device):
        self._left -= 1
        return (self.network.weight * self._slope).sum() / (self._left >= 0)

    def dev_score(self, device):
        return 0


@pytest.mark.parametrize(
    "settings, wanted",
    [
        ({}, [3, 4]),
        ({"l1_penalty": 0.5}, [3.5, 3.5]),
        ({"l2_penalty": 0.5}, [5, 1]),
        ({"clip_norm": 1}, [0.6, 0.8]),
        ({"clip_value": 3.5}, [3, 3.5]),
    ],
)
def test_penalties_and_clipping_shape_the_gradient(settings, wanted):
    trainable, recipe = Slope([3.0, 4.0]), Recipe(**{"epochs": 1, "clip_norm": 99, **settings})
    fit(trainable, recipe, Group(torch.device("cpu")), None, Watcher())
    assert trainable.network.weight.grad[0].tolist() == pytest.approx(wanted, abs=1e-5)


def test_a_loss_that_is_not_finite_stops_the_run_and_leaves_its_last_checkpoint(tmp_path):
    recipe, path, group = (
        Recipe(epochs=4, mixed_precision=False),
        tmp_path / "checkpoint",
        Group(torch.device("cpu")),
    )
    with pytest.raises(
        TrainingFailed, match=r"epoch 3; try a lower learning_rate.*last good state is in"
    ):
        fit(Slope([3.0, 4.0], finite_steps=2), recipe, group, path, Watcher())
    fit(resumed := Slope([3.0, 4.0], finite_steps=2), recipe, group, path, Watcher())
    fit(whole := Slope([3.0, 4.0]), recipe, group, None, Watcher())
    assert torch.equal(resumed.network.weight, whole.network.weight)
