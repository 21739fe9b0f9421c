"""What the tests of awkward attention inputs share."""

import functools

import pytest
import torch

from pointattn import functional as F
from tests.parity import OPERATORS, Sizes
from tests.support import DEVICE

every_operator = pytest.mark.parametrize("operator", OPERATORS)
SMALL = Sizes(points=20, queries=6, clouds=2, heads=1)


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def gather_and_spread(q, k, v, scale=None, normalize="sum"):
    out, wca_map = F.weighted_cross_attention(q, k, v, k[..., 0, 0].sigmoid(), scale=scale)
    return F.reconstruct_tokens(wca_map, out, normalize=normalize)


def pool_and_unpool(q, k, v, scale=None, hard=False):
    pooled, assignment = F.supertoken_pool(q, k, v, hard=hard, scale=scale, eps=0)
    return F.supertoken_unpool(assignment, pooled)


# Each takes q, k and v alike, and gives a convex mix of v.
MIXES = {
    "point": F.point_attention,
    "channel": F.channel_attention,
    "offset": F.offset_attention,
    "weighted, sum": gather_and_spread,
    "weighted, softmax": functools.partial(gather_and_spread, normalize="softmax"),
    "soft pooling": pool_and_unpool,
    "hard pooling": functools.partial(pool_and_unpool, hard=True),
}
every_mix = pytest.mark.parametrize("name", MIXES)
