"""Every module, block and drop-in layer at a tiny size, with inputs of any number of points."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.export import Dim

from pointattn import compat, nn
from pointattn import functional as F
from pointattn.compat import knn_cuda, pointrope, torch_scatter
from pointattn.compat.pointnet2_ops import pointnet2_modules
from pointattn.compat.spconv import pytorch as spconv
from tests.nn.variants.support import trained
from tests.support import DEVICE

DIM = 8
# Exporting every layer and network takes minutes, so by default the tests export those that differ the most.
EXPORTS_ALL = bool(os.environ.get("POINTATTN_EXPORT_ALL"))


class Layer(NamedTuple):
    create: Callable
    shapes: tuple = (("batch", "points", DIM),)  # of the arguments of `forward`

    def build(self, dtype=torch.float32):
        return trained(self.create(), dtype)

    def inputs(self, dtype=torch.float32, **sizes):
        sizes = {"batch": 2, "points": 11, "tokens": 5} | sizes
        shapes = [[sizes.get(axis, axis) for axis in shape] for shape in self.shapes]
        return tuple(torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes)

    def free_axes(self, module):
        """The `dynamic_shapes` that free every named axis, with no bound."""
        dims = {axis: Dim(axis) for axis in ("batch", "points", "tokens")}
        free = tuple({at: dims[axis] for at, axis in enumerate(shape) if axis in dims} for shape in self.shapes)
        return (free,) if isinstance(module, Chain) else free


class InTwoClouds(torch.nn.Module):
    """Point Transformer's layer, with a first cloud that is smaller than a neighbourhood."""

    def __init__(self, padding):
        super().__init__()
        self.layer = compat.PointTransformerLayer(DIM, DIM, 4, nsample=4, padding=padding)

    def forward(self, x, xyz):
        return self.layer([xyz, x, torch.arange(2, device=x.device) * (x.shape[0] - 2) + 2])


class Chain(torch.nn.Module):
    """`call(*layers, *inputs)`, for layers that need one another or more than tensors."""

    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = call, torch.nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.call(*self.layers, *inputs)


def chain(call, *creators, shapes=None):
    return Layer(lambda: Chain(call, *(create() for create in creators)), shapes or (X, XYZ))


def dynamic_tokens(select, aggregate, reconstruct, x, xyz):
    return reconstruct(x, *aggregate(select(x, 2), x, xyz))


def supertokens(optimize, enhance, upsample, x):
    tokens, assignment = optimize(x)
    return upsample(x, enhance(tokens), assignment)


def voxels_and_back(pool, unpool, x, xyz):
    voxels = F.voxelize(F.voxel_grid(xyz, 1.0))
    return unpool(pool(x, voxels), x, voxels)


def in_patches(x, xyz):
    heads = x.unflatten(-1, (2, -1))
    return F.patch_attention(heads, heads, heads, F.serialize(F.voxel_grid(xyz, 0.5)), patch_size=4)


def pointnet2(abstract, propagate, x, xyz):
    centres, features = abstract(xyz, x.mT)
    return propagate(xyz, centres, x.mT, features)


def sparse_convolution(conv, x, xyz):
    indices = torch.cat([xyz[:, :1] > 0, xyz.floor() + 9], dim=1).int()
    return conv(spconv.SparseConvTensor(x, indices, [20] * 3, 2)).features


def small_stand_ins(rotate, search, x, xyz):
    rows = rotate(x[:, None], xyz)[:, 0] + search(xyz, xyz + 1)[0][..., :1]
    bounds = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
    return torch_scatter.segment_csr(rows.flatten(0, 1), bounds, reduce="max")


def down_and_up(aggregate, propagate, x, xyz):
    return propagate(*aggregate(x, xyz), x, xyz)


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
    "Physics_Attention_Structured_Mesh_2D": Layer(
        lambda: compat.Physics_Attention_Structured_Mesh_2D(DIM, 2, 4, slice_num=3),
        (("batch", "points", "tokens", DIM),),
    ),
    "Physics_Attention_Structured_Mesh_3D": Layer(
        lambda: compat.Physics_Attention_Structured_Mesh_3D(DIM, 2, 4, slice_num=3),
        (("batch", "points", "tokens", 2, DIM),),
    ),
    "SubmanifoldConv3d": chain(
        lambda conv, x, xyz: conv(x, xyz.floor().int()) + xyz, lambda: nn.SubmanifoldConv3d(DIM, 3)
    ),
    "GlobalFeatureLearning": Layer(lambda: nn.GlobalFeatureLearning(DIM, 2), (X, XYZ)),
    "dynamic tokens": chain(
        dynamic_tokens, lambda: nn.TokenSparsification(DIM), lambda: nn.TokenAggregation(DIM), nn.TokenReconstruction
    ),
    "supertokens": chain(
        supertokens,
        lambda: nn.SupertokenOptimization(DIM, 3),
        lambda: nn.DeepFeatureEnhancement(DIM, 2),
        lambda: nn.SupertokenUpsampling(DIM),
        shapes=(X,),
    ),
    "patches": chain(
        lambda attend, weigh, pool, x, xyz: pool(weigh(x, attend(x, xyz))) + xyz.mean(),
        lambda: nn.PatchAttention(DIM, 8),
        nn.PatchWeighting,
        lambda: nn.AutoPooling(DIM),
    ),
    "EdgeConvolution": chain(
        lambda edges, x, xyz: edges(x, xyz, F.knn(xyz, xyz, 4).index), lambda: nn.EdgeConvolution(DIM, DIM)
    ),
    "down and up": chain(
        down_and_up,
        lambda: nn.LocalFeatureAggregation(DIM, (DIM,), (1.5,), (4,), layers=2),
        lambda: nn.FeaturePropagation(DIM, DIM, DIM),
    ),
    "SerializedAttention": chain(
        lambda layer, x, xyz: layer(x, 4 * xyz),
        lambda: nn.SerializedAttention(DIM, 1, patch_size=4, curve="hilbert", position_bias=True, rotary=True),
    ),
    "patch_attention": chain(in_patches),
    "voxels and back": chain(voxels_and_back, lambda: nn.VoxelPooling(DIM, 4), lambda: nn.VoxelUnpooling(4, DIM, DIM)),
    "pointnet2_ops": chain(
        pointnet2,
        lambda: pointnet2_modules.PointnetSAModule([DIM, 4], 2, 1.5, 4),
        lambda: pointnet2_modules.PointnetFPModule([DIM + 4, 4]),
    ),
    "spconv": chain(sparse_convolution, lambda: spconv.SubMConv3d(DIM, 3, 3), shapes=(("points", DIM), ("points", 3))),
    "small stand-ins": chain(small_stand_ins, pointrope.PointROPE, lambda: knn_cuda.KNN(2, transpose_mode=True)),
    "chamfer_distance": chain(F.chamfer_distance, shapes=(XYZ, ("batch", "tokens", 3))),
    "PointTransformerLayer": Layer(lambda: InTwoClouds("first"), (("points", DIM), ("points", 3))),
    "PointTransformerLayer, zeros": Layer(lambda: InTwoClouds("zeros"), (("points", DIM), ("points", 3))),
}
OTHER_SIZES = [{"batch": 1, "points": 2, "tokens": 1}, {"batch": 9, "points": 40, "tokens": 9}]


def exported(*names):
    return list(LAYERS) if EXPORTS_ALL else names
