"""DTA-Former's blocks: choose tokens, gather the cloud into them, and spread them back over it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.checks import check_clouds, check_shape
from pointattn.nn.attention import WeightedCrossAttention
from pointattn.nn.blocks.cloudwise import cloud_argsort, cloud_mean, first_points
from pointattn.nn.blocks.layers import LinearNormReLU, at_least_float32, check_positive, take_points
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing
from pointattn.torch_internals import assert_on_device, is_violated

NORMALIZATIONS = ("softmax", "sum")
# Noise of a fixed size would drown the scores: training would pick an even sample, and evaluation only the extremes.
_NOISE_PER_DEVIATION = 0.25


class TokenSelection(NamedTuple):
    """What `TokenSparsification` chose.

    Attributes:
        tokens: the chosen rows, best first: (batch, count, dim), or (count.total, dim) if `count` was a Packing.
        index: their indices among the points, shaped like `tokens` without the channels.
        keep: (batch, points) or packed (total,), each point's decision score, between 0 and 1.
    """

    tokens: Tensor
    index: Tensor  # type: ignore[assignment]
    keep: Tensor


class TokenSparsification(nn.Module):
    """Learnable token sparsification (LTS, Lu 4.1-4.4), which scores the points and keeps the best as tokens.

    A point's score follows from its own features and the cloud's mean.
    Training adds Gumbel noise to the keep logit, in proportion to the spread of the cloud's scores, and passes
    gradients straight through the chosen tokens to their scores. Evaluation is deterministic.

    Args:
        dim: the channels of the points.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_positive(dim=dim)
        self.dim, half = dim, (dim + 1) // 2
        self.embed = LinearNormReLU(dim, half)
        # One layer on [local, global], split so that the global half runs once per cloud.
        self.local = nn.Linear(half, half, bias=False)
        self.context = nn.Linear(half, half)
        self.decide = nn.Linear(half, 2)

    def forward(self, x: Tensor, count: int | Packing, packing: Packing | None = None) -> TokenSelection:
        """Keep the best points of each cloud. Of equal scores, the first wins.

        Args:
            x: (batch, points, dim), or (total, dim) with `packing`.
            count: how many points to keep of every cloud. For packed clouds it may also be the Packing of the
                tokens, which gives each cloud a number of its own.
            packing: where each cloud lies in `x`, if it is packed.
        """
        check_clouds("x", x, packing, self.dim)
        _check_count(count, x, packing)
        embedded = self.embed(x)
        context = cloud_mean(embedded, packing, then=self.context)
        keep_logit, drop_logit = at_least_float32(
            self.decide((apply_linear(self.local, embedded) + context).relu())
        ).unbind(-1)
        # The softmax of two logits is the sigmoid of their difference, which ranks without saturating.
        score = keep_logit - drop_logit
        noisy = score + _noise_for(score.detach(), packing) if self.training else score
        index = first_points(cloud_argsort(noisy.detach(), packing, descending=True), packing, count)
        tokens = take_points(x, index)
        if self.training:
            soft = take_points(noisy[..., None], index).sigmoid()
            tokens = tokens * (1 + (soft - soft.detach())).to(tokens.dtype)
        return TokenSelection(tokens, index, score.sigmoid())


class TokenAggregation(nn.Module):
    """Dynamic token aggregation (DTA, Lu 4.5-4.6): each token adds what it gathers by weighted cross-attention.

    Args:
        dim: the channels of the points and of the tokens.
        heads: how many heads share them.
        position_bias: whether the attention sees the offset between token and point. `forward` then needs `xyz`.
    """

    def __init__(self, dim: int, heads: int = 1, position_bias: bool = True) -> None:
        super().__init__()
        self.attention = WeightedCrossAttention(dim, heads, position_bias=position_bias)

    def forward(
        self,
        selection: TokenSelection,
        x: Tensor,
        xyz: Tensor | None = None,
        packing: Packing | None = None,
        token_packing: Packing | None = None,
    ) -> tuple[Tensor, F.AttentionMap]:
        """Returns new tokens, shaped like `selection.tokens`, and the map that `TokenReconstruction` takes.

        Args:
            selection: from `TokenSparsification`.
            x: (batch, points, dim), or (total, dim) with `packing`.
            xyz: like x, with 3 channels. The position bias needs it.
            packing: where each cloud lies in `x`, if it is packed.
            token_packing: the `count` that `TokenSparsification` got, if that was a Packing.
        """
        selection = TokenSelection(*selection)  # a reentrant checkpoint returns a plain tuple
        token_xyz = None
        if xyz is not None:
            check_shape("xyz", xyz, (*x.shape[:-1], 3))
            token_xyz = take_points(xyz, selection.index)
        gathered, wca_map = self.attention.attend(
            selection.tokens, x, selection.keep, token_xyz, xyz, packing, token_packing
        )
        return selection.tokens + gathered, wca_map


class TokenReconstruction(nn.Module):
    """Iterative token reconstruction (ITR, Lu 4.7): each point adds the tokens, weighted by their attention to it.

    Args:
        heads: those of the `TokenAggregation` that made the map.
        normalize: "softmax", as printed, or "sum". See `functional.reconstruct_tokens`.
    """

    def __init__(self, heads: int = 1, normalize: str = "softmax") -> None:
        super().__init__()
        if normalize not in NORMALIZATIONS:
            raise ValueError(f"normalize must be one of {', '.join(NORMALIZATIONS)}; got {normalize!r}")
        check_positive(heads=heads)
        self.heads, self.normalize = heads, normalize

    def forward(self, x: Tensor, tokens: Tensor, wca_map: F.AttentionMap) -> Tensor:
        """Returns new points, shaped like x.

        Args:
            x: (batch, points, dim), or packed (total, dim).
            tokens: (batch, count, dim), or packed (total tokens, dim), like those that came with the map.
            wca_map: from `TokenAggregation`.
        """
        check_shape("tokens", tokens, ("batch", "count", x.shape[-1]), ("total", x.shape[-1]))
        spread = F.reconstruct_tokens(wca_map, tokens.unflatten(-1, (self.heads, -1)), normalize=self.normalize)
        check_shape("x", x, (*spread.shape[:-2], tokens.shape[-1]))
        return x + spread.flatten(-2)


def _check_count(count: int | Packing, x: Tensor, packing: Packing | None) -> None:
    if isinstance(count, Packing):
        _check_counts(count, x, packing)
        return
    rule = "count must be from 1 to the size of the smallest cloud"
    if packing is not None and torch.compiler.is_compiling():  # the lengths are not known until it runs
        assert_on_device((packing.bounds_on(x.device).diff() >= count).all(), rule)
        return
    fewest = x.shape[1] if packing is None else int(packing.lengths.min())
    if is_violated((count > 0) & (count <= fewest), rule):
        raise ValueError(f"{rule}, {fewest}; got {count}")


def _check_counts(count: Packing, x: Tensor, packing: Packing | None) -> None:
    if packing is None or packing.clouds != count.clouds:
        raise ValueError(f"count is a Packing of {count.clouds} clouds, so x must be packed and hold as many clouds")
    rule = "count must not exceed the size of any cloud"
    if torch.compiler.is_compiling():
        assert_on_device((count.bounds_on(x.device).diff() <= packing.bounds_on(x.device).diff()).all(), rule)
    elif (count.lengths > packing.lengths).any():
        raise ValueError(f"{rule}; got {count} for {packing}")


def _noise_for(score: Tensor, packing: Packing | None) -> Tensor:
    column = score[..., None]
    deviation = cloud_mean((column - cloud_mean(column, packing)).square(), packing, then=torch.sqrt)[..., 0]
    uniform = torch.rand_like(score).clamp(min=torch.finfo(score.dtype).tiny)
    return -_NOISE_PER_DEVIATION * deviation * (-uniform.log()).log()
