"""The attention engine's forward pass: each program holds a tile of queries and streams over the keys."""

import math

import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu.clouds import Place, at_head, find_work
from pointattn.kernels.gpu.merge import empty_partials, merge
from pointattn.kernels.gpu.plan import plan_for
from pointattn.kernels.gpu.products import add_product, added, inner_products, scaled
from pointattn.kernels.gpu.score_tile import (
    MASKED,
    Side,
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
from pointattn.kernels.gpu.views import (
    Column,
    View,
    load_column,
    load_tile,
    store_column,
    store_with_residual,
    view,
    zero_tile,
)
from pointattn.scores import Attended, Scores

_FLOAT32_TERMS = tl.constexpr(10)  # of Taylor's series, for float32's accuracy from 0 to 1


def attend(scores: Scores, v: Tensor, exp_scores: bool, attended: Attended) -> None:
    out, out_residual, lse, lse_residual = attended
    rest = out_residual if out_residual.numel() else None
    plan = plan_for("forward", scores, v)
    is_split = plan.splits > 1
    results = out, lse, lse_residual
    sums, tops, totals = [empty_partials(result, plan.splits) for result in results] if is_split else results
    targets = map(view, (sums, None if is_split else rest, tops, totals))
    plan.launch(_forward, *sides(scores), view(v), *targets, *position_weights(scores), exp_scores, is_split)
    if is_split:
        merge(sums, out, totals, tops, statistics=(lse, lse_residual), out_residual=rest)


@triton.jit(do_not_specialize=["heads", "splits"])
def _forward(
    queries: Side,
    keys: Side,
    values: View,
    out: View,
    out_residual: View,
    lse_or_top: Column,
    rest_or_total: Column,
    weight_pointer: tl.tensor,
    HIDDEN: tl.constexpr,
    EXP_SCORES: tl.constexpr,
    IS_SPLIT: tl.constexpr,
    scale: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    place, first, target, key_place, begin, end = find_work(queries.clouds, keys.clouds, heads, splits, HELD, STEP)
    if first >= place.length:
        return
    q, query_terms = load_tile(queries.features, place, first, HELD), load_terms(queries, place, first, HIDDEN, HELD, 1)
    unit_weights = load_weights(weight_pointer, HIDDEN)
    sums, total = zero_tile(values, HELD), tl.full((HELD,), 0, tl.float32)
    top = tl.full((HELD,), 0.0 if EXP_SCORES else MASKED, tl.float32)
    for start in range(begin, end, STEP):
        key_terms = load_terms(keys, key_place, start, HIDDEN, HELD, STEP)
        products = inner_products(q, load_tile(keys.features, key_place, start, STEP), PRECISION)
        scores = score_tile(products, query_terms, key_terms, unit_weights, scale, PRECISION)
        scores = mask_last_tile(scores, end - start)
        if EXP_SCORES:
            # Weights near 1 would round away all that tells the queries apart, so their 1s are added afterwards.
            weights = _expm1(tl.exp2(scores), _FLOAT32_TERMS if q[0].dtype == tl.float32 else 6)
            total += tl.sum(weights, 1)
        else:
            weights, decay, top, total = softmax_step(scores, top, total)
            sums = scaled(sums, decay[:, None])
        sums = add_product(sums, weights, load_tile(values, key_place, start, STEP), PRECISION)
    if HIDDEN > 0:  # a GPU's clamp drops NaN, and would silently drop the bias with it
        total += _zero_or_nan(query_terms.position, keys.position, key_place, begin, end)
    if EXP_SCORES:
        sums, total = _add_all_values(sums, values, key_place, begin, end), total + (end - begin)
    if not IS_SPLIT:
        sums = scaled(sums, inverse_or_zero(total)[:, None])
        top, total = log_sum_exp(top, total)
    store_with_residual(out, out_residual, target, first, sums)
    store_column(lse_or_top, target, first, top)
    store_column(rest_or_total, target, first, total)


@triton.jit
def _zero_or_nan(u: tl.tuple, t: Column, place: Place, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """For each query, NaN if its position or that of any key is not finite."""
    ROWS: tl.constexpr = 2048
    of_keys = tl.full((ROWS,), 0, tl.float32)
    for start in range(begin, end, ROWS):
        for unit in tl.static_range(len(u)):
            of_keys += 0 * load_column(t, at_head(place, unit), start, ROWS, 0.0)
    result = tl.sum(of_keys)
    for unit in tl.static_range(len(u)):
        result += tl.sum(0 * u[unit], 1)
    return result


@triton.constexpr_function
def _inverse_factorial(n: int) -> float:
    return 1 / math.factorial(n)


@triton.jit
def _expm1(x: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    """Taylor's series, for x from 0 to 1."""
    series = tl.full(x.shape, _inverse_factorial(TERMS), tl.float32)
    for lower in tl.static_range(1, TERMS):
        series = series * x + _inverse_factorial(TERMS - lower)
    return series * x


@triton.jit
def _add_all_values(sums: tl.tuple, values: View, place: Place, begin: tl.tensor, end: tl.tensor) -> tl.tuple:
    ROWS: tl.constexpr = 16  # divides every STEP, so that no row of the next split is read
    columns = zero_tile(values, ROWS)
    for start in tl.range(begin, end, ROWS, loop_unroll_factor=4):
        columns = added(columns, load_tile(values, place, start, ROWS))
    result = ()
    for block in tl.static_range(len(sums)):
        result = result + (sums[block] + tl.sum(columns[block], 0)[None, :],)
    return result
