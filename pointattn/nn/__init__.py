"""Modules. Features are (batch, points, channels), or (total, channels) when packed, in and out."""

from pointattn.nn.attention import ChannelAttention, PointAttention, SupertokenAttention, WeightedCrossAttention
from pointattn.nn.position_bias import PositionBias

__all__ = ["ChannelAttention", "PointAttention", "PositionBias", "SupertokenAttention", "WeightedCrossAttention"]
