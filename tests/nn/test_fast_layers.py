"""The fused loss and the fast dropout, against what PyTorch's own would give."""

import pytest
import torch

from recurra.nn.layers import Dropout
from recurra.nn.losses import head_loss


def test_the_fused_loss_and_its_gradients_equal_pytorchs():
    torch.manual_seed(0)
    head, x = torch.nn.Linear(5, 9).double(), torch.randn(600, 5).double().requires_grad_()
    targets, inputs = torch.randint(9, (600,)), [x, *head.parameters()]
    ours = 3 * head_loss(x, head.weight, head.bias, targets, 0.1)
    plain = 3 * torch.nn.functional.cross_entropy(head(x), targets, label_smoothing=0.1)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs), torch.autograd.grad(plain, inputs)
    )


def test_fast_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    y = Dropout(0.25)(torch.ones(20_001, 8))
    torch.testing.assert_close((y == 0).float().mean(0), torch.full([8], 0.25), atol=0.01, rtol=0)
    assert y.mean().item() == pytest.approx(1, abs=0.01)
