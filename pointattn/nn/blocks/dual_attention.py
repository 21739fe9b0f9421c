"""3DGTN's global block, which all three of Lu's networks use."""

from torch import Tensor, nn

from pointattn.nn.attention import ChannelAttention, PointAttention
from pointattn.nn.blocks.layers import LinearNormReLU
from pointattn.packing import Packing


class GlobalFeatureLearning(nn.Module):
    """GFL (Lu 3.4-3.9): `x + LBR(PSA(x) + CSA(x))`, point-wise and channel-wise attention side by side.

    Args:
        position_bias: whether the point-wise attention sees the coordinates.
        point_attention, channel_attention: False drops that branch, as in Lu's table 3.7.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        position_bias: bool = True,
        point_attention: bool = True,
        channel_attention: bool = True,
    ) -> None:
        super().__init__()
        if not (point_attention or channel_attention):
            raise ValueError("point_attention and channel_attention cannot both be False: leave the block out instead")
        self.point = PointAttention(dim, heads, position_bias=position_bias) if point_attention else None
        self.channel = ChannelAttention(dim, heads) if channel_attention else None
        self.merge = LinearNormReLU(dim, dim)

    def forward(self, x: Tensor, xyz: Tensor | None = None, packing: Packing | None = None) -> Tensor:
        """(batch, points, dim) or packed (total, dim), in and out. The position bias needs `xyz`."""
        branches = [] if self.point is None else [self.point(x, xyz, packing)]
        if self.channel is not None:
            branches.append(self.channel(x, packing))
        return x + self.merge(sum(branches[1:], branches[0]))


class DeepFeatureEnhancement(GlobalFeatureLearning):
    """DFE (3DLST): GFL among the supertokens, which have no coordinates and so no position bias."""

    def __init__(self, dim: int, heads: int, point_attention: bool = True, channel_attention: bool = True) -> None:
        super().__init__(dim, heads, False, point_attention, channel_attention)
