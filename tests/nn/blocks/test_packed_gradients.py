"""A row that all points of a packed cloud share gets the sum of their gradients, however many they are."""

import pytest
import torch

from pointattn import Packing
from pointattn.nn.blocks.cloudwise import cloud_mean, to_points
from pointattn.nn.blocks.patches import PatchWeighting, PatchWeights
from tests.support import DEVICE

LENGTHS = [4096, 0, 6]
pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def ones(*shape, dtype):
    return torch.ones(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def test_a_row_for_each_cloud(dtype):
    rows = ones(3, 2, dtype=dtype)
    to_points(rows, Packing.from_lengths(LENGTHS)).sum().backward()
    assert rows.grad.T.tolist() == [LENGTHS] * 2


def test_the_mean_of_each_cloud(dtype):
    x = ones(sum(LENGTHS), 2, dtype=dtype)
    cloud_mean(x, Packing.from_lengths(LENGTHS)).sum().backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x))


def test_a_row_for_each_patch(dtype):
    x, weights = ones(sum(LENGTHS), 1, dtype=dtype), ones(3, 2, 1, dtype=dtype)
    patch = (torch.arange(len(x), device=DEVICE) > 0).long()
    PatchWeighting()(x, PatchWeights(weights, patch), Packing.from_lengths([4097, 0, 5])).sum().backward()
    assert weights.grad.squeeze(2).tolist() == [[1, 4096], [0, 0], [0, 5]]
