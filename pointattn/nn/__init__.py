"""Modules. Features are (batch, points, channels), or (total, channels) when packed, in and out."""

from pointattn.nn.attention import ChannelAttention, PointAttention, SupertokenAttention, WeightedCrossAttention
from pointattn.nn.blocks.dual_attention import DeepFeatureEnhancement, GlobalFeatureLearning
from pointattn.nn.blocks.dynamic_tokens import (
    TokenAggregation,
    TokenReconstruction,
    TokenSelection,
    TokenSparsification,
)
from pointattn.nn.blocks.layers import LinearNormReLU, PointBatchNorm
from pointattn.nn.blocks.local import EdgeConvolution, FeaturePropagation, LocalFeatureAggregation
from pointattn.nn.blocks.patches import AutoPooling, PatchAttention, PatchWeighting, PatchWeights
from pointattn.nn.blocks.supertokens import SupertokenOptimization, SupertokenUpsampling
from pointattn.nn.convolution import SubmanifoldConv3d
from pointattn.nn.position_bias import PositionBias
from pointattn.nn.serialized import SerializedAttention, VoxelPooling, VoxelUnpooling
from pointattn.nn.variants.channelwise import (
    ChannelAffinityAttention,
    CoordinateChannelAttention,
    PointAndChannelAttention,
)
from pointattn.nn.variants.offset import OffsetAttention, RelationAttention
from pointattn.nn.variants.pointwise import (
    GroupShuffleAttention,
    InputResidualAttention,
    SelfCorrelation,
    ShiftedHeadAttention,
    ValueResidualAttention,
)
from pointattn.nn.variants.vector import VectorAttention

__all__ = [
    "AutoPooling",
    "ChannelAffinityAttention",
    "ChannelAttention",
    "CoordinateChannelAttention",
    "DeepFeatureEnhancement",
    "EdgeConvolution",
    "FeaturePropagation",
    "GlobalFeatureLearning",
    "GroupShuffleAttention",
    "InputResidualAttention",
    "LinearNormReLU",
    "LocalFeatureAggregation",
    "OffsetAttention",
    "PatchAttention",
    "PatchWeighting",
    "PatchWeights",
    "PointAndChannelAttention",
    "PointAttention",
    "PointBatchNorm",
    "PositionBias",
    "RelationAttention",
    "SelfCorrelation",
    "SerializedAttention",
    "ShiftedHeadAttention",
    "SubmanifoldConv3d",
    "SupertokenAttention",
    "SupertokenOptimization",
    "SupertokenUpsampling",
    "TokenAggregation",
    "TokenReconstruction",
    "TokenSelection",
    "TokenSparsification",
    "ValueResidualAttention",
    "VectorAttention",
    "VoxelPooling",
    "VoxelUnpooling",
    "WeightedCrossAttention",
]
