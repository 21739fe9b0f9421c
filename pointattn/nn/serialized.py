"""The layers of Point Transformer V3: attention along a space-filling curve, and voxel pooling and unpooling."""

from typing import Any

from torch import Tensor, nn

from pointattn import functional as F
from pointattn.checks import check_clouds, check_integer, check_shape
from pointattn.functional.patches import as_batch, check_rotary, cut_patches
from pointattn.functional.voxels import check_curve, from_corner
from pointattn.nn.attention import _MultiHead
from pointattn.nn.blocks.layers import PointBatchNorm, at_least_float32
from pointattn.nn.position_bias import PositionBias
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing
from pointattn.segments import take_rows
from pointattn.torch_internals import is_exporting_to_onnx


class SerializedAttention(_MultiHead):
    """Self-attention within patches of points along a space-filling curve. Its time is linear in the number of points.

    Args:
        dim: channels in and out.
        heads: how many heads share them.
        patch_size: the number of points that each point attends to.
        curve: "z", "z-trans", "hilbert" or "hilbert-trans". Successive layers should differ in it, so that their
            patches overlap.
        position_bias: add a learned bias of the offset between two points. Its BatchNorm takes its statistics from
            the pairs within patches.
        rotary: apply `functional.rotary` to the queries and keys. A head then needs at least 6 channels.
        rotary_base: the base of the rotary positions.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        patch_size: int = 1024,
        curve: str = "z",
        position_bias: bool = False,
        rotary: bool = False,
        rotary_base: float = 100.0,
    ) -> None:
        super().__init__(dim, heads)
        check_curve(curve)
        if rotary:
            check_rotary(dim // heads, rotary_base)
        self.patch_size, self.curve = check_integer("patch_size", patch_size, 1), curve
        self.rotary, self.rotary_base = rotary, rotary_base
        self.q = nn.Linear(dim, dim)
        self.kv = nn.Linear(dim, 2 * dim, bias=False)
        self.position_bias = PositionBias() if position_bias else None
        self.projection = nn.Linear(dim, dim)

    def forward(self, x: Tensor, grid: Tensor, packing: Packing | None = None, order: Tensor | None = None) -> Tensor:
        """Mixes the features within each patch.

        Args:
            x: (batch, points, dim), or (total, dim) with `packing`.
            grid: like x with 3 channels, the coordinates in voxels: integers, or `xyz / voxel_size`. The curve
                passes through whole voxels, while the bias and the rotary positions also use the fractions.
            packing: where each cloud lies in `x`, if it is packed.
            order: the result of `functional.serialize`, to share it among layers. It replaces the layer's curve.

        Returns:
            Like x.
        """
        check_clouds("x", x, packing, self.dim)
        check_shape("grid", grid, (*x.shape[:-1], 3))
        if order is None:
            voxels = F.voxel_grid(grid, 1.0, packing) if grid.is_floating_point() else grid
            order = F.serialize(voxels, self.curve, packing)
        patches, rows = cut_patches(order, self.patch_size, x, packing), x.flatten(0, -2)
        q = apply_linear(self.q, take_rows(rows, patches.queries)).unflatten(-1, (self.heads, -1))
        k, v = self._split_heads(apply_linear(self.kv, take_rows(rows, patches.keys)))
        coordinates = []
        if self.rotary or self.position_bias is not None:
            xyz = from_corner(at_least_float32(grid) if grid.is_floating_point() else grid.long(), packing)
            xyz = at_least_float32(xyz).flatten(0, -2)
            query_xyz, key_xyz = take_rows(xyz, patches.queries), take_rows(xyz, patches.keys)
            if self.rotary:
                q, k = F.rotary(q, query_xyz, self.rotary_base), F.rotary(k, key_xyz, self.rotary_base)
            if self.position_bias is not None:
                coordinates = [key_xyz, query_xyz]
        packings: Any = {"packing": patches.key_packing, "query_packing": patches.query_packing}
        if is_exporting_to_onnx():
            (q, k, v, *coordinates), packings = (as_batch(y, patches) for y in (q, k, v, *coordinates)), {}
        position = None if self.position_bias is None else self.position_bias(*coordinates, **packings)
        out = F.point_attention(q, k, v, position=position, **packings).flatten(0, -3)
        return apply_linear(self.projection, take_rows(out, patches.ranks).view(x.shape))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, patch_size={self.patch_size}, curve={self.curve!r}, rotary={self.rotary}"


class VoxelPooling(nn.Module):
    """A linear layer, the maximum over each voxel's points, BatchNorm and GELU.

    Args:
        in_dim: the channels of the points.
        out_dim: the channels of the voxels.
    """

    def __init__(self, in_dim: int, out_dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_dim, out_dim, bias=False)
        self.norm = PointBatchNorm(out_dim)

    def forward(self, x: Tensor, voxels: F.Voxels) -> Tensor:
        """Returns (voxels, out_dim), packed by `voxels.packing`.

        Args:
            x: (batch, points, in_dim), or (total, in_dim) if the voxels were made from a pack.
            voxels: from `functional.voxelize`, for the same points.
        """
        check_shape("x", x, ("batch", "points", self.linear.in_features), ("total", self.linear.in_features))
        return nn.functional.gelu(self.norm(F.voxel_pool(apply_linear(self.linear, x), voxels)))


class VoxelUnpooling(nn.Module):
    """Adds a projection of each voxel to a projection of its points. Each is a linear layer, BatchNorm and GELU.

    Args:
        in_dim: the channels of the voxels.
        skip_dim: the channels that the points had before pooling.
        out_dim: the channels of the result.
    """

    def __init__(self, in_dim: int, skip_dim: int, out_dim: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(in_dim, out_dim, bias=False), PointBatchNorm(out_dim)
        self.skip_linear, self.skip_norm = nn.Linear(skip_dim, out_dim, bias=False), PointBatchNorm(out_dim)

    def forward(self, x: Tensor, skip: Tensor, voxels: F.Voxels) -> Tensor:
        """Returns a tensor like `skip`, with `out_dim` channels.

        Args:
            x: (voxels, in_dim).
            skip: (batch, points, skip_dim), or (total, skip_dim) if the voxels were made from a pack.
            voxels: from `functional.voxelize`, for the points of `skip`.
        """
        check_shape("x", x, ("voxels", self.linear.in_features))
        spread = F.voxel_unpool(nn.functional.gelu(self.norm(apply_linear(self.linear, x))), voxels)
        check_shape("skip", skip, (*spread.shape[:-1], self.skip_linear.in_features))
        return spread + nn.functional.gelu(self.skip_norm(apply_linear(self.skip_linear, skip)))
