"""The reference is the specification, so it must hold wherever the other backends give a result."""

import pytest
import torch

from pointattn import functional as F
from pointattn import use_backend
from tests.attention import gather_and_spread, pool_and_unpool, randn
from tests.parity import Problem, largest
from tests.support import DEVICE


def assert_reference_agrees(function, dtype=torch.float64, **inputs):
    problem = Problem(lambda **inputs: {"out": function(**inputs)}, inputs).to(dtype)
    expected = problem.run()
    with use_backend("reference"):
        results = problem.run()
    assert [name for name, result in results.items() if not result.isfinite().all()] == []
    torch.testing.assert_close(
        results if dtype == torch.float64 else results["out"], expected if dtype == torch.float64 else expected["out"]
    )


def test_a_point_whose_whole_column_of_the_map_underflows():
    q, k, v = 40 * randn(1, 4, 1, 8), 40 * randn(1, 50, 1, 8).abs(), randn(1, 50, 1, 8)
    assert (
        F.weighted_cross_attention(q.double(), k.double(), v.double(), k[..., 0, 0].sigmoid())[1].dense().sum(2) == 0
    ).any()
    assert_reference_agrees(gather_and_spread, q=q, k=k, v=v)


def test_a_token_without_points_and_without_eps():
    q, k = randn(1, 4, 1, 8), randn(1, 20, 1, 8).abs()
    q[:, 0] = -1000
    assert_reference_agrees(pool_and_unpool, q=q, k=k, v=randn(1, 20, 1, 8))


def test_a_cloud_that_is_masked_by_the_lowest_float():
    key_bias = torch.full((1, 20), torch.finfo().min, device=DEVICE)
    x = randn(1, 20, 1, 8)
    assert_reference_agrees(lambda x: F.point_attention(x, x, x, key_bias=key_bias), torch.float32, x=x)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("mix", [F.point_attention, F.offset_attention, pool_and_unpool])
def test_scores_past_the_range_of_float16(mix, autocast):
    q, k = 300 * randn(2, 1, 20, 1, 8)
    assert largest(q[0, :, 0] @ k[0, :, 0].mT) > 8**0.5 * torch.finfo(torch.float16).max
    with torch.autocast(DEVICE.type, torch.float16, enabled=autocast):
        assert_reference_agrees(mix, torch.float16, q=q, k=k, v=torch.randint(1, 4, q.shape))
