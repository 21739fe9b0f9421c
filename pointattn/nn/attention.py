"""The attention operators as layers, with their projections. None adds a residual or a normalisation."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pointattn import functional as F
from pointattn.checks import are_plain, check_clouds, check_queries, check_shape
from pointattn.functional.arguments import read_pooling, read_weighted
from pointattn.functional.attention import gather
from pointattn.functional.supertokens import pool
from pointattn.nn.position_bias import PositionBias
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing
from pointattn.position import Position
from pointattn.scores import SCORE_TENSORS, Scores

_ALL_BUT_KEYS = tuple(name for name in SCORE_TENSORS if name != "k")


class _MultiHead(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or dim < 1 or dim % heads:
            raise ValueError(f"dim must be a positive multiple of heads; got dim={dim} and heads={heads}")
        self.dim, self.heads = dim, heads

    def extra_repr(self) -> str:
        return f"dim={self.dim}, heads={self.heads}"

    def _split_heads(self, projected: Tensor) -> tuple[Tensor, ...]:
        """Views of the parts, each `dim` wide, of a joint projection."""
        return projected.unflatten(-1, (-1, self.heads, self.dim // self.heads)).unbind(-3)


class PointAttention(_MultiHead):
    """Point-wise self-attention (PSA) among the points of each cloud. Its time is quadratic in the points.

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads that share the channels.
        position_bias: whether to add a learned bias of the offset between two points. `forward` then needs `xyz`.
    """

    def __init__(self, dim: int, heads: int, position_bias: bool = False) -> None:
        super().__init__(dim, heads)
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.position_bias = PositionBias() if position_bias else None
        self.projection = nn.Linear(dim, dim)

    def forward(self, x: Tensor, xyz: Tensor | None = None, packing: Packing | None = None) -> Tensor:
        """Let every point attend to every point of its cloud.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            xyz: the coordinates, (batch, points, 3), or packed (total, 3). Only a position bias reads them.
            packing: where each cloud lies among packed points.

        Returns:
            A tensor shaped like x.
        """
        check_clouds("x", x, packing, self.dim)
        position = None
        if self.position_bias is not None:
            position = self.position_bias(_coordinates("xyz", xyz, x), packing=packing)
        out = F.point_attention(*self._split_heads(apply_linear(self.qkv, x)), position=position, packing=packing)
        return apply_linear(self.projection, out.flatten(-2))


class ChannelAttention(_MultiHead):
    """Channel-wise self-attention (CSA), which mixes each head's channels by their correlation over the cloud.

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads that share the channels.
        unit_norm: whether to correlate channels of unit length, with a learned scale for each head. Without it the
            softmax sharpens as the cloud grows.
    """

    def __init__(self, dim: int, heads: int, unit_norm: bool = True) -> None:
        super().__init__(dim, heads)
        self.unit_norm = unit_norm
        self.qkv = nn.Linear(dim, 3 * dim)
        self.scale = nn.Parameter(torch.ones(heads)) if unit_norm else None
        self.projection = nn.Linear(dim, dim)

    def forward(self, x: Tensor, packing: Packing | None = None, group: ProcessGroup | None = None) -> Tensor:
        """Mix the channels of every point.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.
            group: the processes that each hold a part of every cloud, or None if the clouds are whole. Every
                process passes its own points, and gets their results.

        Returns:
            A tensor shaped like x.
        """
        return F.projected_channel_attention(
            x,
            self.qkv,
            self.projection,
            self.heads,
            scale=self.scale,
            unit_norm=self.unit_norm,
            packing=packing,
            group=group,
        )


class SupertokenAttention(_MultiHead):
    """Pool the points into learned supertokens, attend among those, and spread the result back.

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads that share the channels. Each head has its own assignment.
        tokens: the number of supertokens.
        hard: whether to give each point to one supertoken alone. The gradient is still that of the soft assignment.
    """

    def __init__(self, dim: int, heads: int, tokens: int, hard: bool = False) -> None:
        super().__init__(dim, heads)
        if tokens < 1:
            raise ValueError(f"tokens must be at least 1; got {tokens}")
        self.hard = hard
        self.supertokens = nn.Parameter(torch.randn(tokens, heads, dim // heads))
        self.kv = nn.Linear(dim, 2 * dim, bias=False)
        self.among_tokens = PointAttention(dim, heads)
        self.projection = nn.Linear(dim, dim)

    def forward(self, x: Tensor, packing: Packing | None = None, group: ProcessGroup | None = None) -> Tensor:
        """Give every point a summary of its cloud.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.
            group: the processes that each hold a part of every cloud, or None if the clouds are whole. Every
                process passes its own points, and gets their results.

        Returns:
            A tensor shaped like x.
        """
        check_clouds("x", x, packing, self.dim)
        if self.heads > 1 or not are_plain(self.kv, self.projection):
            k, v = self._split_heads(apply_linear(self.kv, x))
            pooled, assignment = pool(*read_pooling(self.supertokens, k, v, packing=packing), self.hard, group=group)
            return apply_linear(self.projection, F.supertoken_unpool(assignment, self._refine(pooled)).flatten(-2))
        # With one head every projection commutes with the pooling, so only the few tokens are projected.
        (to_k, to_v), points = self.kv.weight.chunk(2), x.unsqueeze(-2)
        scores, v = read_pooling(self.supertokens @ to_k, points, points, packing=packing)
        pooled, assignment = pool(scores, v, self.hard, group=group)
        tokens = apply_linear(self.projection, self._refine(pooled @ to_v.mT))
        return F.supertoken_unpool(assignment, tokens).squeeze(-2)

    def _refine(self, pooled: Tensor) -> Tensor:
        tokens = pooled.flatten(-2)
        return (tokens + self.among_tokens(tokens)).view_as(pooled)


class WeightedCrossAttention(_MultiHead):
    """Weighted cross-attention (WCA): tokens gather from all points of their cloud, led by decision scores.

    Args:
        dim: the number of channels of the tokens, of the points and of the result.
        heads: the number of heads that share the channels.
        position_bias: whether to add a learned bias of the offset between token and point. `forward` then needs the
            coordinates of both.
    """

    def __init__(self, dim: int, heads: int, position_bias: bool = False) -> None:
        super().__init__(dim, heads)
        self.q = nn.Linear(dim, dim, bias=False)
        self.kv = nn.Linear(dim, 2 * dim, bias=False)
        self.position_bias = PositionBias() if position_bias else None
        self.projection = nn.Linear(dim, dim)

    def forward(
        self,
        tokens: Tensor,
        x: Tensor,
        keep: Tensor,
        token_xyz: Tensor | None = None,
        xyz: Tensor | None = None,
        packing: Packing | None = None,
        token_packing: Packing | None = None,
        group: ProcessGroup | None = None,
    ) -> Tensor:
        """Let the tokens gather from the points.

        Args:
            tokens: the tokens' features, (batch, tokens, dim), or packed (total tokens, dim).
            x: the points' features, (batch, points, dim), or packed (total, dim).
            keep: each point's decision score, (batch, points), or packed (total,).
            token_xyz: the tokens' coordinates, shaped like `tokens` with 3 channels. Only a position bias reads them.
            xyz: the points' coordinates, shaped like x with 3 channels. Only a position bias reads them.
            packing: where each cloud lies among packed points.
            token_packing: where each cloud lies among packed tokens, if that differs from `packing`.
            group: the processes that each hold a part of every cloud, or None if the clouds are whole. Every
                process passes the same tokens and its own points, and gets the same output.

        Returns:
            A tensor shaped like `tokens`.
        """
        scores, v = self._project(tokens, x, keep, token_xyz, xyz, packing, token_packing, group)
        out, _ = gather(scores, v, group=group)
        return apply_linear(self.projection, out.flatten(-2))

    def attend(
        self,
        tokens: Tensor,
        x: Tensor,
        keep: Tensor,
        token_xyz: Tensor | None = None,
        xyz: Tensor | None = None,
        packing: Packing | None = None,
        token_packing: Packing | None = None,
        group: ProcessGroup | None = None,
    ) -> tuple[Tensor, F.AttentionMap]:
        """Do what `forward` does, and also return the weights.

        Args:
            tokens: the tokens' features, (batch, tokens, dim), or packed (total tokens, dim).
            x: the points' features, (batch, points, dim), or packed (total, dim).
            keep: each point's decision score, (batch, points), or packed (total,).
            token_xyz: the tokens' coordinates, shaped like `tokens` with 3 channels. Only a position bias reads them.
            xyz: the points' coordinates, shaped like x with 3 channels. Only a position bias reads them.
            packing: where each cloud lies among packed points.
            token_packing: where each cloud lies among packed tokens, if that differs from `packing`.
            group: the processes that each hold a part of every cloud, or None if the clouds are whole. Every
                process passes the same tokens and its own points, and gets the same output.

        Returns:
            A tensor shaped like `tokens`, and the map for `reconstruct_tokens`.
        """
        scores, v = self._project(tokens, x, keep, token_xyz, xyz, packing, token_packing, group)
        # Nobody else has the keys, so the map needs no copy of them.
        out, wca_map = gather(scores, v, _ALL_BUT_KEYS, group)
        return apply_linear(self.projection, out.flatten(-2)), wca_map

    def _project(
        self,
        tokens: Tensor,
        x: Tensor,
        keep: Tensor,
        token_xyz: Tensor | None,
        xyz: Tensor | None,
        packing: Packing | None,
        token_packing: Packing | None,
        group: ProcessGroup | None,
    ) -> tuple[Scores, Tensor]:
        clouds = check_clouds("x", x, packing, self.dim)
        token_packing = check_queries("tokens", tokens, clouds, packing, token_packing, self.dim)
        position: Position | None = None
        if self.position_bias is not None:
            coordinates = _coordinates("xyz", xyz, x), _coordinates("token_xyz", token_xyz, tokens)
            position = self.position_bias(*coordinates, packing, token_packing, group)
        q, (k, v) = (
            apply_linear(self.q, tokens).unflatten(-1, (self.heads, -1)),
            self._split_heads(apply_linear(self.kv, x)),
        )
        return read_weighted(q, k, v, keep, None, position, packing, token_packing)


def _coordinates(name: str, xyz: Tensor | None, features: Tensor) -> Tensor:
    if xyz is None:
        raise ValueError(f"{name} must be given, since this layer has position_bias=True; got None")
    check_shape(name, xyz, (*features.shape[:-1], 3))
    return xyz
