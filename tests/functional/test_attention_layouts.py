"""Tensors that lie awkwardly in memory, or pass what an offset or a grid can count."""

import pytest
import torch

from pointattn import functional as F
from tests import parity
from tests.attention import MIXES, SMALL, every_mix, every_operator, randn
from tests.parity import OPERATORS, Sizes, assert_parity
from tests.support import DEVICE, far_apart_rows


def scattered(x, layout):
    """The same numbers, elsewhere in memory."""
    if layout == "sliced":
        return torch.stack([x + 1, x, x + 2], dim=-1 if x.ndim < 4 else 2).select(-1 if x.ndim < 4 else 2, 1)
    if layout == "reversed axes":
        order = tuple(reversed(range(x.ndim)))
        return x.permute(order).contiguous().permute(order)
    return torch.nn.functional.pad(x, (1, 2))[..., 1:-2]


@every_operator
@pytest.mark.parametrize("layout", ["sliced", "reversed axes", "misaligned"])
def test_strides(backend, operator, layout):
    problem = OPERATORS[operator](SMALL._replace(clouds=2, heads=2)).to(torch.float32)
    moved = problem.with_inputs(**{name: scattered(x, layout) for name, x in problem.inputs.items()})
    assert not moved.inputs["k"].is_contiguous()
    assert_parity(moved)


@pytest.mark.parametrize("function", [F.point_attention, F.channel_attention, F.offset_attention, F.supertoken_pool])
def test_one_tensor_three_times_with_an_expanded_gradient(backend, function):
    def summed(x):
        result = function(x, x, x, scale=0.25)
        return {"sum": (result[0] if isinstance(result, tuple) else result).sum(dim=(1, 3))}

    assert_parity(parity.Problem(summed, {"x": torch.randn(2, 19, 2, 16)}))


@every_mix
def test_one_tensor_three_times_equals_three_copies(backend, name):
    x = randn(2, 19, 2, 16).requires_grad_()
    out, from_copies = MIXES[name](x, x, x, scale=0.25), MIXES[name](x.clone(), x.clone(), x.clone(), scale=0.25)
    torch.testing.assert_close(out, from_copies)
    expected = torch.autograd.grad(from_copies, x, torch.ones_like(out))
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)


@every_mix
def test_offsets_beyond_32_bits(backend, name):
    far = far_apart_rows(2049, 16)[None, :, None].copy_(randn(1, 2049, 1, 16))
    if name == "offset":  # quadratic, so take a few rows that span as much
        far = far[:, ::64]

    def step(x):
        x.requires_grad_()
        out = MIXES[name](x if name in ("channel", "offset") else x[:, :5], x, x)
        return out, torch.autograd.grad(out, x, x.detach()[:, : out.shape[1]])

    torch.testing.assert_close(step(far.contiguous()), step(far))


@every_operator
def test_more_clouds_than_a_grid_axis_holds(backend, operator):
    if backend == "triton" and DEVICE.type == "cpu":
        pytest.skip("the interpreter has no grid limit, and would take hours")
    sizes = Sizes(points=16, queries=4, clouds=33_000, heads=2, dim=4)
    problem = OPERATORS[operator](sizes).to(torch.float32)

    def last_half(first):
        inputs = {name: (x[first:] if len(x) == 33_000 else x).requires_grad_() for name, x in problem.inputs.items()}
        outputs = list(problem.function(**inputs).values())
        gradients = torch.autograd.grad(outputs, [inputs["k"], inputs["v"]], [y.detach() for y in outputs])
        return [y[-16_500:] for y in (*outputs, *gradients)]

    torch.testing.assert_close(last_half(0), last_half(16_500))


def test_a_term_that_is_negated_lazily(backend):
    problem = parity.point(SMALL, key_bias="shared").to(torch.float32)
    lazy = torch.complex(0 * problem.inputs["bias"], -problem.inputs["bias"]).conj().imag
    assert lazy.is_neg()
    torch.testing.assert_close(problem.with_inputs(bias=lazy).run(), problem.run())


@every_mix
def test_a_gradient_of_zeros_that_has_no_memory(backend, name):
    x = randn(1, 9, 1, 16).requires_grad_()
    assert not torch.autograd.grad(MIXES[name](x, x, x).sgn().sum(), x)[0].any()
