"""Coordinates keep their digits when matrix products round their factors, as TF32 and autocast make them do."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pointattn import Packing, compat, nn
from pointattn import functional as F
from tests.support import DEVICE

PRODUCTS = {torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm, torch.ops.aten.baddbmm}
POINTS = 64


class RoundedProducts(TorchDispatchMode):
    """Keeps ten bits of each float32 factor, as TF32 does on hardware that has it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in PRODUCTS and args[-1].dtype == torch.float32:
            args = (*args[:-2], *((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in args[-2:]))
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def tf32():
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    try:
        with RoundedProducts():
            yield
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


def edge_convolution(layers):
    layer = nn.EdgeConvolution(8, 8, layers).to(DEVICE).eval()
    return lambda x, xyz: layer(x, xyz, F.knn(xyz, xyz, 4).index)


def vector_attention():
    return nn.VectorAttention(8, share=2, neighbors=4).to(DEVICE).eval()


def point_transformer():
    layer = compat.PointTransformerLayer(8, 8, 2, 4).to(DEVICE).eval()
    return lambda x, xyz: layer([xyz[0], x[0], torch.tensor([POINTS])])


def position_bias(packing):
    layer = nn.PositionBias().to(DEVICE).eval()

    def between_neighbours(x, xyz):
        query, key, _ = layer(xyz) if packing is None else layer(xyz[0], packing=packing)
        return (query - key.roll(1, -2)).view(2, -1, 3)[:, 1:]

    return between_neighbours


def propagation():
    layer = nn.FeaturePropagation(8, 8, 8).to(DEVICE).eval()
    return lambda x, xyz: layer(x[:, ::2], xyz[:, ::2], x, xyz)


def query_and_group():
    return lambda x, xyz: compat.pointnet2_utils.QueryAndGroup(1.0, 4)(xyz, xyz, x.mT)


def coordinate_channel():
    """With keys of 1 and queries that read x - y, the result follows the offsets along a diagonal street."""
    layer = nn.CoordinateChannelAttention(8).to(DEVICE)
    with torch.no_grad():
        layer.q.weight[:, 1] = -layer.q.weight[:, 0]
        layer.q.weight[:, 2] = layer.k.weight[:] = 0
        layer.k.bias[:] = 1
    return layer


LAYERS = {
    "edge convolution": lambda: edge_convolution(1),
    "deep edge convolution": lambda: edge_convolution(2),
    "vector attention": vector_attention,
    "point transformer": point_transformer,
    "position bias": lambda: position_bias(None),
    "packed position bias": lambda: position_bias(Packing.from_lengths([POINTS])),
    "propagation": propagation,
    "query and group": query_and_group,
    "coordinate channel": coordinate_channel,
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("mode", "rounding"),
    [(tf32, 2**-10), (lambda: torch.autocast(DEVICE.type, torch.bfloat16), 2**-8)],
    ids=["tf32", "autocast"],
)
def test_a_wide_cloud_is_rounded_no_more_than_its_features(name, mode, rounding):
    layer, x, xyz = LAYERS[name](), torch.randn(1, POINTS, 8, device=DEVICE), torch.rand(1, POINTS, 3, device=DEVICE)
    xyz[:, POINTS // 2 :] += 1000
    expected = layer(x, xyz)
    with mode():
        out = layer(x, xyz)
    assert (out - expected).norm() < 4 * rounding * expected.norm()
