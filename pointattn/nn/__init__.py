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
from pointattn.nn.position_bias import PositionBias

__all__ = [
    "AutoPooling",
    "ChannelAttention",
    "DeepFeatureEnhancement",
    "EdgeConvolution",
    "FeaturePropagation",
    "GlobalFeatureLearning",
    "LinearNormReLU",
    "LocalFeatureAggregation",
    "PatchAttention",
    "PatchWeighting",
    "PatchWeights",
    "PointAttention",
    "PointBatchNorm",
    "PositionBias",
    "SupertokenAttention",
    "SupertokenOptimization",
    "SupertokenUpsampling",
    "TokenAggregation",
    "TokenReconstruction",
    "TokenSelection",
    "TokenSparsification",
    "WeightedCrossAttention",
]
