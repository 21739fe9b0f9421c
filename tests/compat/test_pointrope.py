import torch

from pointattn import functional as F
from tests.support import DEVICE


def test_the_kernel_turns_in_place_and_a_negative_factor_turns_back(installed):
    from pointrope import pointrope

    x, positions = torch.randn(2, 5, 3, 18, device=DEVICE), torch.randint(50, (2, 5, 3), device=DEVICE)
    tokens = x.clone()
    pointrope(tokens, positions, 100.0, 2.0)
    torch.testing.assert_close(tokens, F.rotary(x, 2 * positions))
    pointrope(tokens, positions, 100.0, -2.0)
    torch.testing.assert_close(tokens, x)


def test_the_module_takes_heads_first_and_leaves_its_input(installed):
    from pointrope import PointROPE

    x, positions = torch.randn(2, 3, 5, 18, device=DEVICE), torch.randint(50, (2, 5, 3), device=DEVICE)
    out = PointROPE(freq=10.0)(x.requires_grad_(), positions)
    torch.testing.assert_close(out, F.rotary(x.transpose(1, 2), positions, 10).transpose(1, 2))
    torch.testing.assert_close(torch.autograd.grad(out.square().sum(), x)[0], 2 * x)
