"""The operators as functions. Heads come last: (batch, points, heads, dim), or (total, heads, dim) when packed."""

from pointattn.functional.attention import AttentionMap, point_attention, reconstruct_tokens, weighted_cross_attention
from pointattn.functional.chamfer import chamfer_distance
from pointattn.functional.channel import channel_attention, projected_channel_attention
from pointattn.functional.convolution import NeighborTable, neighbor_table, submanifold_conv
from pointattn.functional.geometry import ball_query, group, interpolate, knn, neighbor_max
from pointattn.functional.patches import patch_attention, rotary
from pointattn.functional.sampling import farthest_point_sample, sample_packing
from pointattn.functional.supertokens import Assignment, offset_attention, supertoken_pool, supertoken_unpool
from pointattn.functional.voxels import Voxels, serialize, voxel_grid, voxel_pool, voxel_unpool, voxelize

__all__ = [
    "Assignment",
    "AttentionMap",
    "NeighborTable",
    "Voxels",
    "ball_query",
    "chamfer_distance",
    "channel_attention",
    "farthest_point_sample",
    "group",
    "interpolate",
    "knn",
    "neighbor_max",
    "neighbor_table",
    "offset_attention",
    "patch_attention",
    "point_attention",
    "projected_channel_attention",
    "reconstruct_tokens",
    "rotary",
    "sample_packing",
    "serialize",
    "submanifold_conv",
    "supertoken_pool",
    "supertoken_unpool",
    "voxel_grid",
    "voxel_pool",
    "voxel_unpool",
    "voxelize",
    "weighted_cross_attention",
]
