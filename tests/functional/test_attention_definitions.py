"""What the formulas leave open: ties, kinks, NaN, dropout and the dense matrices."""

import pytest
import torch

from pointattn import Packing, Position, use_backend
from pointattn import functional as F
from tests import parity
from tests.attention import SMALL, randn
from tests.parity import largest
from tests.support import DEVICE, DTYPES


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [40, 150])
def test_hard_assignment_picks_a_largest_logit(backend, dtype, count):
    tokens, k = randn(1, count, 2, 16).to(dtype), randn(1, 70, 2, 16).to(dtype)
    logits = torch.einsum("bnhd,bshd->bnhs", k.double(), tokens.double())
    for hard in (True, False):
        index = F.supertoken_pool(tokens, k, k, hard=hard)[1].index()
        assert index.dtype == torch.int64
        assert largest(logits.amax(-1) - logits.gather(-1, index[..., None])[..., 0]) < 1e-5


@pytest.mark.parametrize("count", [3, 150])
def test_ties_go_to_the_lowest_token(backend, count):
    tokens, k = torch.ones(count, 1, 16, device=DEVICE), torch.ones(1, 9, 1, 16, device=DEVICE)
    tokens[0] = 0
    assert F.supertoken_pool(tokens, k, k, hard=True)[1].index().eq(1).all()


def test_a_hidden_unit_at_its_kink_has_no_slope(backend):
    u, t = (torch.zeros(1, 5, 1, device=DEVICE, requires_grad=True) for _ in range(2))
    x = randn(1, 5, 1, 16)
    F.point_attention(x, x, x, position=Position(u, t, randn(1))).square().sum().backward()
    assert not u.grad.any()
    assert not t.grad.any()


@pytest.mark.parametrize("packed", [False, True])
def test_dense_matrices_reproduce_the_operators(backend, packed):
    q, k, v, keep = randn(2, 4, 2, 8), randn(2, 9, 2, 8), randn(2, 9, 2, 8), randn(2, 9)
    packing = Packing.from_lengths([9, 9]) if packed else None
    points = [x.flatten(0, 1) if packed else x for x in (k, v, keep)]
    out, wca_map = F.weighted_cross_attention(q, *points, packing=packing)
    pooled, assignment = F.supertoken_pool(q, *points[:2], eps=0, packing=packing)
    weights, shares = wca_map.dense(), assignment.dense()
    if packed:
        weights, shares = torch.stack(weights.split(9, dim=2)), torch.stack(shares.split(9, dim=1))
    torch.testing.assert_close(torch.einsum("bhsn,bnhd->bshd", weights, v), out)
    torch.testing.assert_close(shares.sum(2).mT, assignment.mass())
    torch.testing.assert_close(torch.einsum("bhns,bnhd->bshd", shares, v) / assignment.mass()[..., None], pooled)


def test_channel_dropout_matches_the_reference(backend):
    x = randn(2, 9, 2, 8)
    torch.manual_seed(1)
    dropped = F.channel_attention(x, x, x, dropout=0.5)
    torch.manual_seed(1)
    with use_backend("reference"):
        torch.testing.assert_close(dropped, F.channel_attention(x, x, x, dropout=0.5))
        assert not torch.allclose(dropped, F.channel_attention(x, x, x))


@pytest.mark.parametrize("points", [9, 1100], ids=["whole", "split"])
@pytest.mark.parametrize("side", ["u", "t"])
def test_nan_in_a_position_is_not_dropped(backend, points, side):
    problem = parity.point(SMALL._replace(points=points), position=True).to(torch.float32)
    problem.inputs[side][0, -1, 1] = torch.nan
    with use_backend("reference"):
        expected = problem.function(**problem.inputs)["out"].isnan()
    assert torch.equal(problem.function(**problem.inputs)["out"].isnan(), expected)
