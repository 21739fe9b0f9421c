"""3DGTN's global block, which all three of Lu's networks use."""

from torch import Tensor, nn

from pointattn.nn.attention import ChannelAttention, PointAttention
from pointattn.nn.blocks.layers import LinearNormReLU
from pointattn.packing import Packing


class GlobalFeatureLearning(nn.Module):
    """Global feature learning (GFL, Lu 3.4-3.9): point-wise and channel-wise attention side by side.

    It computes `x + LinearNormReLU(PointAttention(x) + ChannelAttention(x))`.

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads that share the channels.
        position_bias: whether the point-wise attention sees the coordinates. `forward` then needs `xyz`.
        point_attention: whether to keep the point-wise branch. Lu's table 3.7 drops each branch in turn.
        channel_attention: whether to keep the channel-wise branch.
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
        """Give every point what it gathers from its whole cloud.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            xyz: the coordinates, (batch, points, 3), or packed (total, 3). Only a position bias reads them.
            packing: where each cloud lies among packed points.

        Returns:
            A tensor shaped like x.
        """
        branches = [] if self.point is None else [self.point(x, xyz, packing)]
        if self.channel is not None:
            branches.append(self.channel(x, packing))
        return x + self.merge(sum(branches[1:], branches[0]))


class DeepFeatureEnhancement(GlobalFeatureLearning):
    """3DLST's deep feature enhancement (DFE), which is global feature learning among the supertokens.

    Supertokens have no coordinates, so the block has no position bias. Call it on (batch, tokens, dim).

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads that share the channels.
        point_attention: whether to keep the point-wise branch.
        channel_attention: whether to keep the channel-wise branch.
    """

    def __init__(self, dim: int, heads: int, point_attention: bool = True, channel_attention: bool = True) -> None:
        super().__init__(dim, heads, False, point_attention, channel_attention)
