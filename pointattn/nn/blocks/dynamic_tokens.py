"""DTA-Former's blocks: choose tokens, gather the cloud into them, and spread them back over it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.checks import check_clouds, check_shape
from pointattn.nn.attention import WeightedCrossAttention
from pointattn.nn.blocks.layers import LinearNormReLU, at_least_float32, check_positive, cloud_mean, take_points
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing
from pointattn.torch_internals import assert_on_device

NORMALIZATIONS = ("softmax", "sum")
# Noise of a fixed size drowns the scores. Training then sees an even sample, and evaluation the extremes.
_NOISE_PER_DEVIATION = 0.25


class TokenSelection(NamedTuple):
    """What `TokenSparsification` chose.

    Attributes:
        tokens: (batch, count, dim), the chosen rows, best first.
        index: (batch, count), their places among the points.
        keep: (batch, points) or packed (total,), each point's decision score, between 0 and 1.
    """

    tokens: Tensor
    index: Tensor  # type: ignore[assignment]
    keep: Tensor


class TokenSparsification(nn.Module):
    """LTS (Lu 4.1-4.4): score each point from its own features and the cloud's mean, and keep the best.

    Training adds Gumbel noise to the keep logit, in proportion to the spread of the cloud's scores, and passes
    gradients straight through the chosen tokens to their scores. Evaluation is deterministic.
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

    def forward(self, x: Tensor, count: int, packing: Packing | None = None) -> TokenSelection:
        """Keeps `count` rows of each cloud in (batch, points, dim) or packed (total, dim)."""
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
        index = _top_of_each_cloud(noisy.detach(), count, packing)
        tokens = take_points(x, index)
        if self.training:
            soft = take_points(noisy[..., None], index).sigmoid()
            tokens = tokens * (1 + (soft - soft.detach())).to(tokens.dtype)
        return TokenSelection(tokens, index, score.sigmoid())


class TokenAggregation(nn.Module):
    """DTA (Lu 4.5-4.6): each kept token adds what it gathers from all points by weighted cross-attention."""

    def __init__(self, dim: int, heads: int = 1, position_bias: bool = True) -> None:
        super().__init__()
        self.attention = WeightedCrossAttention(dim, heads, position_bias=position_bias)

    def forward(
        self, selection: TokenSelection, x: Tensor, xyz: Tensor | None = None, packing: Packing | None = None
    ) -> tuple[Tensor, F.AttentionMap]:
        """Returns the tokens (batch, count, dim), and the WCA map that `TokenReconstruction` takes.

        Args:
            selection: from `TokenSparsification`.
            x: (batch, points, dim) or packed (total, dim).
            xyz: the points' coordinates, which the position bias needs.
        """
        selection = TokenSelection(*selection)  # a reentrant checkpoint returns a plain tuple
        token_xyz = None
        if xyz is not None:
            check_shape("xyz", xyz, (*x.shape[:-1], 3))
            token_xyz = take_points(xyz, selection.index)
        gathered, wca_map = self.attention.attend(selection.tokens, x, selection.keep, token_xyz, xyz, packing)
        return selection.tokens + gathered, wca_map


class TokenReconstruction(nn.Module):
    """ITR (Lu 4.7): each point adds a mix of the tokens, weighted by how much they attended to it.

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
        """From points (batch, points, dim) or packed (total, dim) and tokens (batch, count, dim), new points."""
        check_shape("tokens", tokens, ("batch", "count", x.shape[-1]))
        spread = F.reconstruct_tokens(wca_map, tokens.unflatten(-1, (self.heads, -1)), normalize=self.normalize)
        check_shape("x", x, (*spread.shape[:-2], tokens.shape[-1]))
        return x + spread.flatten(-2)


def _check_count(count: int, x: Tensor, packing: Packing | None) -> None:
    rule = "count must be from 1 to the size of the smallest cloud"
    if packing is not None and torch.compiler.is_compiling():  # the lengths are not known until it runs
        assert_on_device((packing.bounds_on(x.device).diff() >= count).all(), rule)
        return
    fewest = x.shape[1] if packing is None else int(packing.lengths.min())
    if not 0 < count <= fewest:
        raise ValueError(f"{rule}, {fewest}; got {count}")


def _noise_for(score: Tensor, packing: Packing | None) -> Tensor:
    column = score[..., None]
    deviation = cloud_mean((column - cloud_mean(column, packing)).square(), packing, then=torch.sqrt)[..., 0]
    uniform = torch.rand_like(score).clamp(min=torch.finfo(score.dtype).tiny)
    return -_NOISE_PER_DEVIATION * deviation * (-uniform.log()).log()


def _top_of_each_cloud(score: Tensor, count: int, packing: Packing | None) -> Tensor:
    if packing is None:
        return score.topk(count).indices
    order = score.argsort(descending=True, stable=True)
    order = order[packing.batch_on(score.device)[order].argsort(stable=True)]
    return order[packing.bounds_on(score.device)[:-1, None] + torch.arange(count, device=score.device)]
