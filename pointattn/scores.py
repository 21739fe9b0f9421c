"""The one form in which scores travel from the public functions to every backend, and the results that come back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LOG2E = math.log2(math.e)


class Scores(NamedTuple):
    """`scale * query_gain_i * key_gain_j * q_i.k_j + key_bias_j + sum_m weight_m relu(u_im - t_jm)`, unevaluated.

    Every tensor has a batch axis. On a packed side it has size 1, and that side's bounds tell the clouds apart.
    All but q and k are in `sum_dtype`. The ops' schemas and the order of their gradients follow from these fields.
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

    def row_terms(self) -> dict[str, Tensor]:
        """The tensors that have a row for each query or key, by name. A backend gives a gradient for each."""
        return {name: term for name in _ROW_TERMS if (term := getattr(self, name)) is not None}

    def empty_gradients(self) -> "Scores":
        """For a backend to fill with the gradient of each row term, under that term's name.

        For u and t it gives the sums of the scores' gradient over the pairs where u > t. The gradients of u, t and
        the weight all follow from those.
        """
        return Scores(**{name: empty_like(term) for name, term in self.row_terms().items()})  # type: ignore[arg-type]


SCORE_TENSORS = tuple(name for name, kind in Scores.__annotations__.items() if kind is not float)
_ROW_TERMS = tuple(name for name in SCORE_TENSORS if name not in ("weight", "query_bounds", "key_bounds"))


class Attended(NamedTuple):
    """The results of the attention engine. A query without a key has 0 in all."""

    out: Tensor  # (batch, queries, heads, width of v)
    out_residual: Tensor  # see `empty_residual`
    lse: Tensor  # (batch, queries, heads): each query's log-sum-exp, in base 2
    lse_residual: Tensor  # what rounding took from that

    @classmethod
    def empty(cls, scores: Scores, v: Tensor) -> "Attended":
        q, out = scores.q, empty_output(scores.q, v)
        return cls(out, empty_residual(out), empty_statistic(q), empty_statistic(q))


class Pooled(NamedTuple):
    """The results of pooling, where the points are the queries of `Scores` and the tokens its keys."""

    values: Tensor  # (batch, tokens, heads, width of v)
    mass: Tensor  # (batch, tokens, heads): each token's summed weight
    lse: Tensor  # (batch, points, heads): each point's log-sum-exp in base 2, if the backend's backward pass needs it
    choice: Tensor  # (batch, points, heads): each point's token if the pooling is hard, and otherwise no rows
    values_residual: Tensor  # see `empty_residual`

    @classmethod
    def empty(cls, scores: Scores, v: Tensor, hard: bool) -> "Pooled":
        choice = empty_statistic(scores.q, torch.int64, rows=None if hard else 0)
        values = empty_output(scores.k, v)
        return cls(values, empty_statistic(scores.k), empty_statistic(scores.q), choice, empty_residual(values))


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of sums and statistics over such features."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def count_clouds(tensor: Tensor, bounds: Tensor | None) -> int:
    return tensor.shape[0] if bounds is None else bounds.shape[0] - 1


def empty_statistic(features: Tensor, dtype: torch.dtype | None = None, rows: int | None = None) -> Tensor:
    """One number for each row and head, (batch, rows, heads), with each head's rows adjacent in memory."""
    batch, all_rows, heads, _ = features.shape
    rows = all_rows if rows is None else rows
    return features.new_empty_strided((batch, rows, heads), (heads * rows, 1, rows), dtype=dtype or sum_dtype(features))


def empty_residual(result: Tensor) -> Tensor:
    """For what rounding to 16 bits takes from a result. For wider dtypes it has no rows.

    A backward pass subtracts the result from each value that it averages. If the values share a mean, little is left
    of them, and the rounding would swamp it. So the backward pass reads the result plus this residual.
    """
    batch, rows, heads, width = result.shape
    return result.new_empty((batch, rows if result.dtype.itemsize == 2 else 0, heads, width))


def empty_like(tensor: Tensor) -> Tensor:
    """Contiguous, whatever the tensor's strides."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def empty_output(rows_like: Tensor, width_like: Tensor) -> Tensor:
    batch, rows, heads, _ = rows_like.shape
    return width_like.new_empty((batch, rows, heads, width_like.shape[3]))
