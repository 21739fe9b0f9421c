"""A row that many packed points share gets the sum of their gradients, in float32 and in a fixed order."""

import pytest
import torch

from pointattn import Packing
from pointattn.nn.blocks.cloudwise import cloud_mean, to_points
from pointattn.nn.blocks.layers import take_points
from pointattn.nn.blocks.patches import PatchWeighting, PatchWeights
from tests.support import DEVICE

LENGTHS = [4096, 0, 6]
in_16_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def ones(*shape, dtype):
    return torch.ones(shape, dtype=dtype, device=DEVICE, requires_grad=True)


@in_16_bits
def test_a_row_for_each_cloud(dtype):
    rows = ones(3, 2, dtype=dtype)
    to_points(rows, Packing.from_lengths(LENGTHS)).sum().backward()
    assert rows.grad.T.tolist() == [LENGTHS] * 2


@in_16_bits
def test_the_mean_of_each_cloud(dtype):
    x = ones(sum(LENGTHS), 2, dtype=dtype)
    cloud_mean(x, Packing.from_lengths(LENGTHS)).sum().backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x))


@in_16_bits
def test_a_row_for_each_patch(dtype):
    x, weights = ones(sum(LENGTHS), 1, dtype=dtype), ones(3, 2, 1, dtype=dtype)
    patch = (torch.arange(len(x), device=DEVICE) > 0).long()
    PatchWeighting()(x, PatchWeights(weights, patch), Packing.from_lengths([4097, 0, 5])).sum().backward()
    assert weights.grad.squeeze(2).tolist() == [[1, 4096], [0, 0], [0, 5]]


@pytest.mark.parametrize("take", [take_points, lambda rows, _: to_points(rows, Packing.from_lengths([16000, 0, 384]))])
def test_two_threads_add_in_the_order_of_one(take):
    rows = torch.randn(3, 64, device=DEVICE, requires_grad=True)
    out = take(rows, torch.randint(3, (8, 2048), device=DEVICE))
    seed, threads, grads = torch.randn_like(out), torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            grads += torch.autograd.grad(out, rows, seed, retain_graph=True)
    finally:
        torch.set_num_threads(threads)
    assert grads[0].equal(grads[1])
