"""The attention engine's forward pass: each program holds a tile of queries and streams over the keys."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu.merge import empty_partials, merge
from pointattn.kernels.gpu.plan import plan_engine
from pointattn.kernels.gpu.presplit import load_streamed
from pointattn.kernels.gpu.products import add_product, added, inner_products, scaled
from pointattn.kernels.gpu.replay import replayed
from pointattn.kernels.gpu.row_sums import add_weights, total_weights, zero_weight_sums
from pointattn.kernels.gpu.score_tile import (
    MASKED,
    Side,
    at_most_zero,
    hidden_unit,
    inverse_or_zero,
    load_terms,
    load_weights,
    log_sum_exp,
    mask_last_tile,
    position_weights,
    score_tile,
    sides,
    softmax_step,
)
from pointattn.kernels.gpu.segments import Segment, at_head, at_least_once, find_work
from pointattn.kernels.gpu.views import (
    Column,
    View,
    if_kept,
    load_column,
    load_tile,
    store_column,
    store_with_residual,
    view,
    zero_tile,
)
from pointattn.scores import Attended, Scores


@replayed
def attend(scores: Scores, v: Tensor, exp_scores: bool, attended: Attended) -> None:
    out, out_residual, lse, lse_residual = attended
    residual = if_kept(out_residual)
    plan = plan_engine("forward", scores, v, (scores.k, v))
    is_split = plan.splits > 1
    results = out, lse, lse_residual
    sums, row_maxes, row_sums = [empty_partials(result, plan.splits) for result in results] if is_split else results
    targets = map(view, (sums, None if is_split else residual, row_maxes, row_sums))
    inputs = *plan.stream(scores.k, v), *sides(scores), view(v)
    plan.launch(_forward, *inputs, *targets, *position_weights(scores), exp_scores, is_split)
    if is_split:
        merge(sums, out, row_sums, row_maxes, statistics=(lse, lse_residual), out_residual=residual)


@triton.jit(do_not_specialize=["heads", "splits"])
def _forward(
    streamed_k: tl.tuple,
    streamed_v: tl.tuple,
    queries: Side,
    keys: Side,
    values: View,
    out: View,
    out_residual: View,
    lse_or_max: Column,
    residual_or_sum: Column,
    weight_pointer: tl.tensor,
    HIDDEN: tl.constexpr,
    EXP_SCORES: tl.constexpr,
    IS_SPLIT: tl.constexpr,
    scale: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    segment, first, target, key_segment, begin, end = find_work(
        queries.clouds, keys.clouds, heads, splits, BLOCK_M, BLOCK_N
    )
    if first >= segment.length:
        return
    DTYPE: tl.constexpr = values.pointer.dtype.element_ty
    q = load_tile(queries.features, segment, first, BLOCK_M)
    query_terms = load_terms(queries, segment, first, HIDDEN, BLOCK_M, 1)
    unit_weights = load_weights(weight_pointer, HIDDEN)
    acc, weight_sums = zero_tile(values, BLOCK_M), zero_weight_sums(BLOCK_M, PRECISION)
    row_max = tl.full((BLOCK_M,), 0.0 if EXP_SCORES else MASKED, tl.float32)
    for start in range(begin, at_least_once(begin, end), BLOCK_N):
        key_terms = load_terms(keys, key_segment, start, HIDDEN, BLOCK_M, BLOCK_N)
        products = inner_products(q, load_streamed(streamed_k, key_segment, start, BLOCK_M, BLOCK_N), PRECISION)
        scores = mask_last_tile(score_tile(products, query_terms, key_terms, unit_weights, scale), end - start)
        if EXP_SCORES:
            # The weights are all close to 1, and 16 bits would round their differences away. So the loop takes each
            # weight less 1, and the plain sum of the values is added after it.
            weights = _expm1(tl.exp2(at_most_zero(scores)), PRECISION)
        else:
            weights, decay, row_max = softmax_step(scores, row_max)
            acc, weight_sums = scaled(acc, decay[:, None]), weight_sums * decay[:, None]
        weight_sums = add_weights(weight_sums, weights, DTYPE, PRECISION)
        acc = add_product(acc, weights, load_streamed(streamed_v, key_segment, start, BLOCK_M, BLOCK_N), PRECISION)
    row_sum = total_weights(weight_sums)
    if HIDDEN > 0:  # a GPU's clamp drops NaN, and would silently drop the bias with it
        row_sum += _zero_or_nan(query_terms.position, keys.position, key_segment, begin, end)
    if EXP_SCORES:
        acc, row_sum = _add_all_values(acc, values, key_segment, begin, end), row_sum + (end - begin)
    if not IS_SPLIT:
        acc = scaled(acc, inverse_or_zero(row_sum)[:, None])
        row_max, row_sum = log_sum_exp(row_max, row_sum)
    store_with_residual(out, out_residual, target, first, acc)
    store_column(lse_or_max, target, first, row_max)
    store_column(residual_or_sum, target, first, row_sum)


@triton.jit
def _zero_or_nan(u: tl.tuple, t: Column, segment: Segment, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """For each query, NaN if its position or that of any key is not finite."""
    ROWS: tl.constexpr = 2048
    of_keys = tl.full((ROWS,), 0, tl.float32)
    for start in range(begin, end, ROWS):
        for unit in tl.static_range(len(u)):
            of_keys += 0 * load_column(hidden_unit(t, unit), at_head(segment, 0), start, ROWS, 0.0)
    result = tl.sum(of_keys)
    for unit in tl.static_range(len(u)):
        result += tl.sum(0 * u[unit], 1)
    return result


def _fit_expm1(terms: int) -> tl.constexpr:
    """The polynomial that equals `expm1(x) / x` at Chebyshev's points from 0 to 1, from its highest power down."""
    fit = np.polynomial.Chebyshev.interpolate(lambda x: np.expm1(x) / x, terms - 1, domain=(0, 1))
    return tl.constexpr(tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()))


# Seven terms are as exact as float32, and four as float16.
_LONG, _SHORT = tl.constexpr(7), tl.constexpr(4)
_LONG_SERIES, _SHORT_SERIES = _fit_expm1(_LONG.value), _fit_expm1(_SHORT.value)


@triton.jit
def _expm1(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """For x from 0 to 1."""
    SERIES: tl.constexpr = _LONG_SERIES if PRECISION == "tf32x3" else _SHORT_SERIES
    series = tl.full(x.shape, SERIES[0], tl.float32)
    for term in tl.static_range(1, _LONG if PRECISION == "tf32x3" else _SHORT):
        series = series * x + SERIES[term]
    return series * x


@triton.jit
def _add_all_values(acc: tl.tuple, values: View, segment: Segment, begin: tl.tensor, end: tl.tensor) -> tl.tuple:
    ROWS: tl.constexpr = 16  # divides every BLOCK_N, so that no row of the next split is read
    columns = zero_tile(values, ROWS)
    for start in tl.range(begin, end, ROWS, loop_unroll_factor=4):
        columns = added(columns, load_tile(values, segment, start, ROWS))
    result = ()
    for block in tl.static_range(len(acc)):
        result = result + (acc[block] + tl.sum(columns[block], 0)[None, :],)
    return result
