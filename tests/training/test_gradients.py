"""Real-time recurrent learning, penalties, clipping, and a loss that is not finite."""

import pytest
import torch

from recurra.api.jobs import Watcher
from recurra.core.errors import TrainingFailed
from recurra.metrics.classification import ACCURACY
from recurra.nn import rtrl
from recurra.nn.stack import RecurrentStack
from recurra.recipes.base import Recipe
from recurra.training.group import Group
from recurra.training.loop import fit


@pytest.mark.parametrize("cell", rtrl.CELLS)
def test_rtrl_in_chunks_gives_the_gradient_of_full_backpropagation(cell):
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

    dev_metric = ACCURACY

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
