"""Point-wise attention, weighted cross-attention, and token reconstruction from its map."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pointattn.backend import current_backend
from pointattn.functional.arguments import read_attention, read_tokens, read_weighted, unbatched
from pointattn.functional.handles import GuardedWeights, Weights, held, in_full_precision
from pointattn.ops.attention import attend
from pointattn.packing import Packing
from pointattn.position import Position
from pointattn.reference import attention as reference
from pointattn.reference.per_cloud import by_map, by_scores, join
from pointattn.scores import LOG2E, SCORE_TENSORS, Scores


@dataclass(frozen=True, eq=False, repr=False)
class AttentionMap:
    """The map of a weighted cross-attention. It carries gradients, and holds no tokens x points tensor."""

    _weights: Weights  # its statistic is the log-sum-exp, or None on the reference backend
    _backend: str

    def dense(self) -> Tensor:
        """The map as a matrix, for a plot: (batch, heads, tokens, points).

        For packed points it is (heads, tokens, total), with each cloud's map in its own columns; if the tokens are
        packed too, also in its own rows.
        """
        scores, _ = self._weights.read()
        maps = in_full_precision(functools.partial(by_map, lambda weights: weights), scores)
        if scores.query_bounds is not None:
            heads = zip(*(weights[0] for weights in maps), strict=True)
            return torch.stack([torch.block_diag(*blocks) for blocks in heads])
        return unbatched(torch.cat(maps, dim=3), scores.key_bounds)


def point_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    position: Position | None = None,
    key_bias: Tensor | None = None,
    packing: Packing | None = None,
    query_packing: Packing | None = None,
) -> Tensor:
    """`softmax(scale * q.k + position bias + key_bias) v` within each cloud. A query without a key gives 0.

    Args:
        q: (batch, queries, heads, dim), or packed (total queries, heads, dim).
        k: (batch, points, heads, dim), or packed (total, heads, dim).
        v: like k, with a width of its own.
        scale: `dim ** -0.5` by default.
        position: the position bias, shared by the heads.
        key_bias: (batch, points) or (batch, points, heads); packed, without the batch axis. -inf masks a point.
        packing: of the points.
        query_packing: of packed queries, if it differs from `packing`.

    Returns:
        Like q, with the width of v.
    """
    scores, v = read_attention(q, k, v, scale, position, key_bias, None, packing, query_packing)
    return run_attention(scores, v, current_backend())[0]


def weighted_cross_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keep: Tensor,
    *,
    scale: float | None = None,
    position: Position | None = None,
    packing: Packing | None = None,
    query_packing: Packing | None = None,
) -> tuple[Tensor, AttentionMap]:
    """`softmax(keep * scale * q.k + position bias) v`: tokens gather from points, led by decision scores.

    Args:
        q, k, v, scale, position, packing, query_packing: as for `point_attention`.
        keep: (batch, points), or packed (total,): each point's decision score.

    Returns:
        The output, and the map for `reconstruct_tokens`.
    """
    return gather(*read_weighted(q, k, v, keep, scale, position, packing, query_packing), exposed=SCORE_TENSORS)


def reconstruct_tokens(wca_map: AttentionMap, tokens: Tensor, *, normalize: str = "softmax") -> Tensor:
    """Spread tokens back over the points by the transposed map, on the backend that made the map.

    Args:
        wca_map: from `weighted_cross_attention`.
        tokens: like that call's q, with a width of their own.
        normalize: how a point's column of the map becomes weights: by a "softmax" over the tokens, as the thesis
            prints it, or divided by its "sum".

    Returns:
        Like that call's k, with the width of the tokens.
    """
    if not isinstance(wca_map, AttentionMap):
        raise TypeError(f"wca_map must be the second result of weighted_cross_attention; got {type(wca_map).__name__}")
    if normalize not in ("softmax", "sum"):
        raise ValueError(f"normalize must be 'softmax' or 'sum'; got {normalize!r}")
    scores, lse = wca_map._weights.read()
    tokens = read_tokens(tokens, scores.q, scores.query_bounds)
    if lse is None:
        formula = functools.partial(reference.reconstruct_tokens, normalize=normalize)
        out = join(by_scores(formula, scores, (tokens, scores.query_bounds)), scores.key_bounds)
    else:
        out = attend(tokens, normalize == "softmax", wca_map._backend, *_transposed(scores, lse))[0]
    return unbatched(out, scores.key_bounds)


def gather(scores: Scores, v: Tensor, exposed: Sequence[str] = ()) -> tuple[Tensor, AttentionMap]:
    """`weighted_cross_attention` for checked arguments.

    Args:
        exposed: the terms that whoever gets the map could change. None are, if it stays with the caller.
    """
    scores, backend = held(scores, exposed), current_backend()
    out, lse = run_attention(scores, v, backend)
    return out, AttentionMap((GuardedWeights if exposed else Weights)(scores, lse), backend)


def run_attention(scores: Scores, v: Tensor, backend: str) -> tuple[Tensor, Tensor | None]:
    """The output in the caller's layout, and the log-sum-exp unless the reference ran."""
    if backend == "reference":
        out, lse = join(by_map(reference.weighted_sum, scores, (v, scores.key_bounds)), scores.query_bounds), None
    else:
        out, _, lse, _ = attend(v, False, backend, *scores)
    return unbatched(out, scores.query_bounds), lse


def _transposed(scores: Scores, lse: Tensor) -> Scores:
    """The logarithm of the map, with the points as queries."""
    return Scores(
        q=scores.k,
        k=scores.q,
        query_gain=scores.key_gain,
        key_bias=lse * (-1 / LOG2E),
        u=None if scores.t is None else -scores.t,
        t=None if scores.u is None else -scores.u,
        weight=scores.weight,
        query_bounds=scores.key_bounds,
        key_bounds=scores.query_bounds,
        scale=scores.scale,
    )
