"""The scores of one tile of queries and keys, in base 2. Every attention and pooling kernel gets them here."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pointattn import scores as host
from pointattn.kernels.gpu.products import inner_products
from pointattn.kernels.gpu.segments import Clouds, Segment, at_head, clouds_of
from pointattn.kernels.gpu.views import Column, load_along, view

LOG2E = tl.constexpr(host.LOG2E)
MASKED = tl.constexpr(float("-inf"))
# Differences of positions are scaled into [0, 1], where a GPU subtracts and clamps in a single instruction.
_SHRINK = tl.constexpr(2.0**-50)


class Side(NamedTuple):
    """A kernel argument: the queries' or the keys' part of `Scores`."""

    clouds: Clouds
    features: Any
    gain: Any
    bias: Any
    position: Any


class Terms(NamedTuple):
    """Inside a kernel: a tile's gain, bias and hidden units. Each is a tuple of columns, empty if there is none."""

    gain: Any
    bias: Any
    position: Any


def sides(scores: host.Scores) -> tuple[Side, Side]:
    q, k = scores.q, scores.k
    return (
        Side(clouds_of(q, scores.query_bounds), view(q), view(scores.query_gain), None, _units(scores.u)),
        Side(clouds_of(k, scores.key_bounds), view(k), view(scores.key_gain), view(scores.key_bias), _units(scores.t)),
    )


def _units(position: Tensor | None) -> Any:
    return None if position is None else view(position.contiguous())


def position_weights(scores: host.Scores) -> tuple[Any, int]:
    """The arguments of `load_weights`."""
    return (None, 0) if scores.weight is None else (scores.weight.contiguous(), scores.weight.shape[0])


@triton.jit
def load_terms(
    side: Side, segment: Segment, first: tl.tensor, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Terms:
    """A side's terms, laid out as by `load_along`."""
    gain, bias, position = (), (), ()
    if side.gain is not None:
        gain = (load_along(side.gain, segment, first, ROWS, COLUMNS),)
    if side.bias is not None:
        bias = (load_along(side.bias, segment, first, ROWS, COLUMNS) * LOG2E,)
    for unit in tl.static_range(HIDDEN):
        column = hidden_unit(side.position, unit)
        position = position + (load_along(column, at_head(segment, 0), first, ROWS, COLUMNS),)
    return Terms(gain, bias, position)


@triton.jit
def hidden_unit(position: Column, unit: tl.constexpr) -> Column:
    """One unit's column, to be read at head 0. The units are adjacent, so they share one address in registers."""
    return Column(position.pointer + unit, position.batch_stride, position.row_stride, position.head_stride)


@triton.jit
def load_weights(pointer: tl.tensor, HIDDEN: tl.constexpr) -> tl.tuple:
    weights = ()
    for unit in tl.static_range(HIDDEN):
        weights = weights + (tl.load(pointer + unit) * (LOG2E / _SHRINK),)
    return weights


@triton.jit
def score_tile(products: tl.tensor, queries: Terms, keys: Terms, weights: tl.tuple, scale: tl.tensor) -> tl.tensor:
    """The scores, from the products q.k either way round.

    Every kernel must round a huge score alike, or its weight comes out far from what the forward pass had. So even
    without a bias this is a multiply-add, which the compiler cannot fuse with the subtraction that follows.
    """
    gain = tl.full((1, 1), LOG2E, tl.float32) * scale
    if len(queries.gain) > 0:
        gain = gain * queries.gain[0]
    if len(keys.gain) > 0:
        gain = gain * keys.gain[0]
    bias = tl.broadcast_to(keys.bias[0], products.shape) if len(keys.bias) > 0 else 0.0
    scores = tl.fma(products, tl.broadcast_to(gain, products.shape), bias)
    for unit in tl.static_range(len(weights)):
        scores += weights[unit] * tl.clamp(queries.position[unit] * _SHRINK - keys.position[unit] * _SHRINK, 0.0, 1.0)
    return scores


@triton.jit
def assignment_scores(
    rows: tl.tuple,
    columns: tl.tuple,
    tokens: Terms,
    scale: tl.tensor,
    PRECISION: tl.constexpr,
    SWAPPED: tl.constexpr = False,
) -> tl.tensor:
    """The scores of points and supertokens, or SWAPPED the other way round. Only the tokens have a term, their bias."""
    products = inner_products(rows, columns, PRECISION, SWAPPED)
    return score_tile(products, Terms((), (), ()), tokens, (), scale)


@triton.jit
def at_most_zero(log_weights: tl.tensor) -> tl.tensor:
    """No weight exceeds 1, but the rounding of huge scores can put its logarithm far above 0. NaN stays NaN."""
    return tl.minimum(log_weights, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def is_active(u: tl.tensor, t: tl.tensor) -> tl.tensor:
    """The slope of a hidden unit, 1 where u > t and otherwise 0."""
    return tl.clamp(u * (1 / _SHRINK) - t * (1 / _SHRINK), 0.0, 1.0)


@triton.jit
def mask_columns(scores: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, scores.shape[1])[None, :] < count, scores, MASKED)


@triton.jit
def mask_last_tile(scores: tl.tensor, remaining: tl.tensor) -> tl.tensor:
    """Masks the columns past the cloud's end. A branch spares the whole tiles that work."""
    if remaining < scores.shape[1]:
        scores = mask_columns(scores, remaining)
    return scores


@triton.jit
def mask_by_bias(tokens: Terms, count: tl.tensor, COLUMNS: tl.constexpr) -> Terms:
    """Gives the columns past `count` a bias that masks them, which costs a loop nothing."""
    bias = tokens.bias[0] if len(tokens.bias) > 0 else tl.full((1, COLUMNS), 0, tl.float32)
    return Terms((), (mask_columns(bias, count),), ())


@triton.jit
def safe_shift(row_max: tl.tensor) -> tl.tensor:
    """A row's largest score, made safe to subtract when all its scores are masked."""
    return tl.where(row_max == MASKED, 0.0, row_max)


@triton.jit
def softmax_step(scores: tl.tensor, row_max: tl.tensor) -> tl.tuple:
    """Takes in more columns. Returns their weights, the factor by which the earlier ones decay, and the new maximum."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    shift = safe_shift(new_max)
    return tl.exp2(scores - shift[:, None]), tl.exp2(row_max - shift), new_max


@triton.jit
def log_sum_exp(row_max: tl.tensor, row_sum: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's log-sum-exp, and what rounding took from it. Both are 0 for a row without a key."""
    shift, log_total = safe_shift(row_max), tl.log2(tl.where(row_sum == 0, 1.0, row_sum))
    lse = shift + log_total
    return lse, shift - lse + log_total


@triton.jit
def inverse_or_zero(divisor: tl.tensor) -> tl.tensor:
    """`1 / divisor`, or 0 for a divisor so small that its inverse could overflow."""
    return tl.where(divisor < 2.0**-126, 0.0, 1 / divisor)
