"""Every module and drop-in layer at a tiny size, with inputs of any number of points."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from pointattn import compat, nn
from tests.nn.variants.support import trained
from tests.support import DEVICE

DIM = 8


class Layer(NamedTuple):
    create: Callable
    shapes: tuple = (("batch", "points", DIM),)  # of the arguments of `forward`

    def build(self, dtype=torch.float32):
        return trained(self.create(), dtype)

    def inputs(self, dtype=torch.float32, **sizes):
        sizes = {"batch": 2, "points": 11, "tokens": 5} | sizes
        shapes = [[sizes.get(axis, axis) for axis in shape] for shape in self.shapes]
        return tuple(torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes)


class InTwoClouds(torch.nn.Module):
    """Point Transformer's layer, with a first cloud that is smaller than a neighbourhood."""

    def __init__(self, padding):
        super().__init__()
        self.layer = compat.PointTransformerLayer(DIM, DIM, 4, nsample=4, padding=padding)

    def forward(self, x, xyz):
        return self.layer([xyz, x, torch.arange(2, device=x.device) * (x.shape[0] - 2) + 2])


X, XYZ = ("batch", "points", DIM), ("batch", "points", 3)
CROSS = ("batch", "tokens", DIM), X, ("batch", "points"), ("batch", "tokens", 3), XYZ
LAYERS = {
    "PointAttention": Layer(lambda: nn.PointAttention(DIM, 2, position_bias=True), (X, XYZ)),
    "ChannelAttention": Layer(lambda: nn.ChannelAttention(DIM, 2)),
    "SupertokenAttention": Layer(lambda: nn.SupertokenAttention(DIM, 2, 3)),
    "SupertokenAttention, hard": Layer(lambda: nn.SupertokenAttention(DIM, 1, 3, hard=True)),
    "WeightedCrossAttention": Layer(lambda: nn.WeightedCrossAttention(DIM, 2, position_bias=True), CROSS),
    "ChannelAffinityAttention": Layer(lambda: nn.ChannelAffinityAttention(DIM, 16), (("batch", 16, DIM),)),
    "CoordinateChannelAttention": Layer(lambda: nn.CoordinateChannelAttention(DIM), (X, XYZ)),
    "PointAndChannelAttention": Layer(lambda: nn.PointAndChannelAttention(DIM, 2)),
    "OffsetAttention": Layer(lambda: nn.OffsetAttention(DIM)),
    "RelationAttention": Layer(lambda: nn.RelationAttention(DIM)),
    "GroupShuffleAttention": Layer(lambda: nn.GroupShuffleAttention(DIM, 2)),
    "InputResidualAttention": Layer(lambda: nn.InputResidualAttention(DIM)),
    "SelfCorrelation": Layer(lambda: nn.SelfCorrelation(DIM)),
    "ShiftedHeadAttention": Layer(lambda: nn.ShiftedHeadAttention(DIM)),
    "ValueResidualAttention": Layer(lambda: nn.ValueResidualAttention(DIM)),
    "VectorAttention": Layer(lambda: nn.VectorAttention(DIM, share=4, neighbors=4), (X, XYZ)),
    "SA_Layer": Layer(lambda: compat.SA_Layer(DIM), (("batch", DIM, "points"),)),
    "XCA": Layer(lambda: compat.XCA(DIM, 2)),
    "Physics_Attention_Irregular_Mesh": Layer(lambda: compat.Physics_Attention_Irregular_Mesh(DIM, 2, 4, slice_num=3)),
    "PointTransformerLayer": Layer(lambda: InTwoClouds("first"), (("points", DIM), ("points", 3))),
    "PointTransformerLayer, zeros": Layer(lambda: InTwoClouds("zeros"), (("points", DIM), ("points", 3))),
}
