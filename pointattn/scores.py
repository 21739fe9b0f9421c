"""The one form in which scores travel from the public functions to every backend."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LOG2E = math.log2(math.e)
EXPM1_TERMS = 10  # of Taylor's series, for float32's accuracy from 0 to 1


class Scores(NamedTuple):
    """`scale * query_gain_i * key_gain_j * q_i.k_j + key_bias_j + sum_m weight_m relu(u_im - t_jm)`, unevaluated.

    Every tensor has a batch axis. On a packed side it has size 1, and that side's bounds tell the clouds apart.
    All but q and k are in `sum_dtype`.
    """

    q: Tensor  # (batch, queries, heads, dim)
    k: Tensor  # (batch, keys, heads, dim)
    query_gain: Tensor | None = None  # (batch, queries)
    key_gain: Tensor | None = None  # (batch, keys)
    key_bias: Tensor | None = None  # (batch, keys, heads)
    u: Tensor | None = None  # (batch, queries, hidden)
    t: Tensor | None = None  # (batch, keys, hidden)
    weight: Tensor | None = None  # (hidden,)
    query_bounds: Tensor | None = None  # (clouds + 1,)
    key_bounds: Tensor | None = None  # (clouds + 1,)
    scale: float = 1.0


class ScoreGradients(NamedTuple):
    """What a backend's backward pass gives for `Scores`. A field is None where the scores lack that term."""

    q: Tensor
    k: Tensor
    query_gain: Tensor | None
    key_gain: Tensor | None
    key_bias: Tensor | None
    # The scores' gradient, summed over the pairs where u > t. Those of u, t and the weight all follow from these.
    query_steps: Tensor | None  # like u
    key_steps: Tensor | None  # like t


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of sums and statistics over such features."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def count_clouds(tensor: Tensor, bounds: Tensor | None) -> int:
    return tensor.shape[0] if bounds is None else bounds.shape[0] - 1


def empty_statistic(features: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """One number for each row and head, (batch, rows, heads), with each head's rows adjacent in memory."""
    batch, rows, heads, _ = features.shape
    return features.new_empty_strided((batch, rows, heads), (heads * rows, 1, rows), dtype=dtype or sum_dtype(features))


def empty_output(rows_like: Tensor, width_like: Tensor) -> Tensor:
    return width_like.new_empty((*rows_like.shape[:3], width_like.shape[3]))


def empty_pooling(scores: Scores, v: Tensor, hard: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For the pooled values, the tokens' mass, and the points' log-sum-exp and token (without rows if soft)."""
    index = empty_statistic(scores.q if hard else scores.q[:, :0], torch.int64)
    return empty_output(scores.k, v), empty_statistic(scores.k), empty_statistic(scores.q), index


def moments_shape(a: Tensor, power: int, bounds: Tensor | None) -> tuple[int, ...]:
    """That of `ops.channel.channel_gram`'s result."""
    heads, dim = a.shape[2:]
    return count_clouds(a, bounds), heads, dim + 2 * (power > 0), dim


def empty_out_rest(scores: Scores, v: Tensor) -> Tensor:
    """For what rounding to 16 bits takes from the output; without rows where that is not kept.

    The backward pass reads the output. Its rounding shifts all score gradients of a query alike, which cancels in
    the features' gradients but adds up in those of the position bias.
    """
    is_kept = scores.weight is not None and v.dtype.itemsize == 2
    batch, rows, heads, _ = scores.q.shape
    return v.new_empty((batch, rows if is_kept else 0, heads, v.shape[3]))


class Attended(NamedTuple):
    """The results of the attention engine. A query without a key has 0 in all."""

    out: Tensor
    out_rest: Tensor  # see `empty_out_rest`
    lse: Tensor  # each query's log-sum-exp, in base 2
    lse_rest: Tensor  # what rounding took from that

    @classmethod
    def empty(cls, scores: Scores, v: Tensor) -> "Attended":
        q = scores.q
        return cls(empty_output(q, v), empty_out_rest(scores, v), empty_statistic(q), empty_statistic(q))
