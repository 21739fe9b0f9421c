"""Point-wise attention, weighted cross-attention, and token reconstruction from its map."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from pointattn.backend import current_backend
from pointattn.functional.arguments import read_attention, read_tokens, read_weighted, unbatched
from pointattn.functional.handles import GuardedWeights, Weights, held, in_full_precision
from pointattn.functional.parts import merge_attention
from pointattn.ops.attention import attend
from pointattn.packing import Packing
from pointattn.position import Position
from pointattn.reference import attention as reference
from pointattn.reference.per_cloud import Clouds, by_map, by_scores, join
from pointattn.scores import LOG2E, SCORE_TENSORS, Attended, Scores, sum_dtype


@dataclass(frozen=True, eq=False, repr=False)
class AttentionMap:
    """The weights of a weighted cross-attention, as `weighted_cross_attention` returns them.

    The map carries gradients. It holds no tokens x points tensor, and forms its weights again on each use.
    """

    _weights: Weights  # its statistic is the log-sum-exp, or None for whole clouds on the reference backend
    _backend: str
    _is_split: bool = False

    def dense(self) -> Tensor:
        """Form the map as a matrix, for a plot.

        Returns:
            (batch, heads, tokens, points). For packed points it is (heads, tokens, total), with each cloud's map in
            its own columns; if the tokens are packed too, also in its own rows. Of a cloud that is split over
            processes, it holds the columns of this process's points.
        """
        scores, lse = self._weights.read()
        if self._is_split:
            maps = in_full_precision(lambda wide: _by_log_map(torch.exp, wide, lse), scores)
        else:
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
    """Compute `softmax(scale * q.k + position bias + key_bias) v` within each cloud.

    Args:
        q: the queries, (batch, queries, heads, dim), or packed (total queries, heads, dim).
        k: the keys, (batch, points, heads, dim), or packed (total, heads, dim).
        v: the values, shaped like k but with a width of their own.
        scale: the factor of `q.k`, which is `dim ** -0.5` by default.
        position: the position bias, which the heads share.
        key_bias: a term added to each point's scores, (batch, points) or (batch, points, heads), and without the
            batch axis if packed. A bias of -inf masks the point.
        packing: where each cloud lies among packed points.
        query_packing: where each cloud lies among packed queries, if that differs from `packing`.

    Returns:
        A tensor shaped like q, with the width of v. A query without any key gives 0.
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
    group: ProcessGroup | None = None,
) -> tuple[Tensor, AttentionMap]:
    """Compute `softmax(keep * scale * q.k + position bias) v`: tokens gather from the points of their cloud.

    Args:
        q: the tokens' queries, (batch, tokens, heads, dim), or packed (total tokens, heads, dim).
        k: the points' keys, (batch, points, heads, dim), or packed (total, heads, dim).
        v: the points' values, shaped like k but with a width of their own.
        keep: each point's decision score, (batch, points), or packed (total,).
        scale: the factor of `q.k`, which is `dim ** -0.5` by default.
        position: the position bias, which the heads share.
        packing: where each cloud lies among packed points.
        query_packing: where each cloud lies among packed tokens, if that differs from `packing`.
        group: the processes that each hold a part of every cloud, or None if the clouds are whole. Every
            process passes the same q and its own points, and gets the same output.

    Returns:
        The output, shaped like q with the width of v, and the map for `reconstruct_tokens`.
    """
    scores, v = read_weighted(q, k, v, keep, scale, position, packing, query_packing)
    return gather(scores, v, SCORE_TENSORS, group)


def reconstruct_tokens(wca_map: AttentionMap, tokens: Tensor, *, normalize: str = "softmax") -> Tensor:
    """Spread tokens back over the points by the transposed map, on the backend that made the map.

    Args:
        wca_map: the second result of `weighted_cross_attention`.
        tokens: the values to spread, shaped like that call's q but with a width of their own.
        normalize: how a point's column of the map becomes weights: by a "softmax" over the tokens, as the thesis
            prints it, or divided by its "sum".

    Returns:
        A tensor shaped like that call's k, with the width of the tokens.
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
    elif wca_map._backend == "reference":

        def spread(log_map: Tensor, tokens: Tensor) -> Tensor:
            return reference.weighted_sum((log_map.exp() if normalize == "softmax" else log_map).mT.softmax(3), tokens)

        out = join(_by_log_map(spread, scores, lse, (tokens, scores.query_bounds)), scores.key_bounds)
    else:
        out = attend(tokens, normalize == "softmax", wca_map._backend, *_transposed(scores, lse))[0]
    return unbatched(out, scores.key_bounds)


def gather(
    scores: Scores, v: Tensor, exposed: Sequence[str] = (), group: ProcessGroup | None = None
) -> tuple[Tensor, AttentionMap]:
    """`weighted_cross_attention` for checked arguments.

    Args:
        scores: from `read_weighted`, with the tokens as queries.
        v: the values, (batch, points, heads, width).
        exposed: the names of the terms that whoever gets the map could change in place. There are none if the map
            stays with the caller.
        group: the processes that each hold a part of every cloud, or None if the clouds are whole.
    """
    scores, backend = held(scores, exposed), current_backend()
    out, lse = run_attention(scores, v, backend) if group is None else _run_on_parts(scores, v, backend, group)
    return out, AttentionMap((GuardedWeights if exposed else Weights)(scores, lse), backend, group is not None)


def run_attention(scores: Scores, v: Tensor, backend: str) -> tuple[Tensor, Tensor | None]:
    """The output in the caller's layout, and the log-sum-exp unless the reference ran."""
    if backend == "reference":
        out, lse = join(by_map(reference.weighted_sum, scores, (v, scores.key_bounds)), scores.query_bounds), None
    else:
        out, _, lse, _ = attend(v, False, backend, *scores)
    return unbatched(out, scores.query_bounds), lse


def _run_on_parts(scores: Scores, v: Tensor, backend: str, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """`run_attention` over the points of all processes."""
    if backend == "reference":
        out = join(by_map(reference.weighted_sum, scores, (v, scores.key_bounds)), scores.query_bounds)
        lse = join(by_scores(lambda dense: dense.to(sum_dtype(v)).logsumexp(3).mT * LOG2E, scores), scores.query_bounds)
        part = Attended(out, torch.zeros_like(out), lse, torch.zeros_like(lse))
    else:
        part = Attended(*attend(v, False, backend, *scores))
    out, lse = merge_attention(scores, part, group)
    return unbatched(out, scores.query_bounds), lse


def _by_log_map(formula: Callable[..., Tensor], scores: Scores, lse: Tensor, *others: Clouds) -> list[Tensor]:
    """`by_cloud` for a formula whose first argument is the logarithm of this process's columns of a map."""

    def with_log_map(dense: Tensor, lse: Tensor, *tensors: Tensor) -> Tensor:
        return formula(dense - lse.mT.unsqueeze(3) / LOG2E, *tensors)

    return by_scores(with_log_map, scores, (lse, scores.query_bounds), *others)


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
