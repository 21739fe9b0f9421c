"""Pooling's forward pass. When all tokens fit one tile, assigning and pooling are a single pass over the points."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu.merge import empty_partials, merge
from pointattn.kernels.gpu.plan import Plan, plan_for, plan_one_tile
from pointattn.kernels.gpu.products import add_product, narrow, scaled
from pointattn.kernels.gpu.replay import replayed
from pointattn.kernels.gpu.row_sums import add_weights, total_weights, zero_weight_sums
from pointattn.kernels.gpu.score_tile import (
    MASKED,
    Side,
    assignment_scores,
    inverse_or_zero,
    load_terms,
    log_sum_exp,
    mask_by_bias,
    mask_last_tile,
    sides,
    softmax_step,
)
from pointattn.kernels.gpu.segments import Segment, at_least_once, find_work
from pointattn.kernels.gpu.views import (
    Column,
    View,
    if_kept,
    load_along,
    load_column,
    load_tile,
    pick_rows,
    store_column,
    store_tile,
    view,
    zero_tile,
)
from pointattn.scores import Pooled, Scores


@replayed
def pool(scores: Scores, v: Tensor, hard: bool, eps: float, pooled: Pooled) -> None:
    out, mass, lse, index, residual = pooled
    points_and_tokens, assignment = sides(scores), (view(lse), view(index) if hard else None)
    plan = plan_one_tile("pool_one_tile", scores, v)
    assigns = plan is not None
    if plan is None:
        plan_for("forward", scores, v, may_split=False).launch(_assign, *points_and_tokens, *assignment)
        plan = plan_for("pool", scores, v, holds_keys=True)
    sums, masses = _partial_sums(plan, points_and_tokens, v, out, assignment, assigns)
    merge(sums, out, masses, None, (mass,), if_kept(residual), eps=0.0 if hard else eps, least_divisor=float(hard))


@replayed
def scatter(scores: Scores, values: Tensor, choice: Tensor, out: Tensor) -> None:
    plan = plan_for("pool", scores, values, holds_keys=True)
    merge(_partial_sums(plan, sides(scores), values, out, (None, view(choice)), assigns=False)[0], out)


@replayed
def gather(scores: Scores, tokens: Tensor, choice: Tensor, out: Tensor) -> None:
    plan = plan_for("forward", scores, tokens, may_split=False)
    plan.launch(_gather, *sides(scores), view(tokens), view(choice), view(out))


def _partial_sums(
    plan: Plan, points_and_tokens: tuple[Side, Side], v: Tensor, like: Tensor, assignment: Any, assigns: bool
) -> tuple[Tensor, Tensor]:
    sums = empty_partials(like, plan.splits)
    masses = sums.new_empty(sums.shape[:3])
    plan.launch(_pool, *points_and_tokens, view(v), *assignment, view(sums), view(masses), assigns)
    return sums, masses


@triton.jit
def _first_largest(scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Each row's first column that holds `row_max`, or 0 in a row of NaN."""
    COLUMNS: tl.constexpr = scores.shape[1]
    return tl.min(tl.where(scores == row_max[:, None], tl.arange(0, COLUMNS)[None, :], COLUMNS), 1) % COLUMNS


@triton.jit
def _store_assignment(
    lse: Column,
    index: Column,
    segment: Segment,
    first: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    choice: tl.tensor,
    tokens: tl.tensor,
) -> None:
    store_column(lse, segment, first, log_sum_exp(row_max, row_sum)[0])
    if index is not None:
        store_column(index, segment, first, tl.where(choice < tokens, choice, 0))


@triton.jit(do_not_specialize=["heads", "splits"])
def _assign(
    points: Side,
    tokens: Side,
    lse: Column,
    index: Column,
    scale: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each point's log-sum-exp over the tokens and, with `index`, its likeliest token."""
    segment, first, _, token_segment, begin, end = find_work(
        points.clouds, tokens.clouds, heads, splits, BLOCK_M, BLOCK_N
    )
    if first >= segment.length:
        return
    k = load_tile(points.features, segment, first, BLOCK_M)
    row_max, row_sum = tl.full((BLOCK_M,), MASKED, tl.float32), tl.full((BLOCK_M,), 0, tl.float32)
    choice = tl.full((BLOCK_M,), 0, tl.int32)
    for start in range(begin, at_least_once(begin, end), BLOCK_N):
        q = load_tile(tokens.features, token_segment, start, BLOCK_N)
        terms = load_terms(tokens, token_segment, start, 0, BLOCK_M, BLOCK_N)
        scores = mask_last_tile(assignment_scores(k, q, terms, scale, PRECISION), end - start)
        weights, decay, new_max = softmax_step(scores, row_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        if index is not None:
            choice = tl.where(new_max > row_max, start + _first_largest(scores, new_max), choice)
        row_max = new_max
    _store_assignment(lse, index, segment, first, row_max, row_sum, choice, end)


@triton.jit(do_not_specialize=["heads", "splits"])
def _pool(
    points: Side,
    tokens: Side,
    values: View,
    lse: Column,
    index: Column,
    partial_sums: View,
    partial_mass: Column,
    ASSIGNS: tl.constexpr,  # the tile holds all tokens, so `lse` and `index` are written here and not read
    scale: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    segment, first, target, point_segment, begin, end = find_work(
        tokens.clouds, points.clouds, heads, splits, BLOCK_M, BLOCK_N
    )
    if first >= segment.length:
        return
    DTYPE: tl.constexpr = values.pointer.dtype.element_ty
    # A token that no point favours has tiny weights. Scaling them up keeps them from underflowing in float16.
    LIFT: tl.constexpr = 2.0**15 if tl.float16 == DTYPE else 1.0
    q, token_ids = load_tile(tokens.features, segment, first, BLOCK_M), first + tl.arange(0, BLOCK_M)
    # A softmax is cheapest with the tokens across the tile, and the product with the values with the tokens down it.
    if ASSIGNS:
        terms = mask_by_bias(load_terms(tokens, segment, first, 0, BLOCK_N, BLOCK_M), segment.length, BLOCK_M)
    else:
        terms = load_terms(tokens, segment, first, 0, BLOCK_M, 1)
    acc, mass = zero_tile(values, BLOCK_M), zero_weight_sums(BLOCK_M, PRECISION)
    for start in range(begin, at_least_once(begin, end), BLOCK_N):
        if ASSIGNS:
            k = load_tile(points.features, point_segment, start, BLOCK_N)
            scores = assignment_scores(k, q, terms, scale, PRECISION)
            weights, _, row_max = softmax_step(scores, tl.full((BLOCK_N,), MASKED, tl.float32))
            row_sum = tl.sum(weights, 1)
            choice = _first_largest(scores, row_max)
            _store_assignment(lse, index, point_segment, start, row_max, row_sum, choice, segment.length)
            is_point = tl.arange(0, BLOCK_N) < end - start
            if index is None:
                weights *= tl.where(is_point, LIFT * inverse_or_zero(row_sum), 0.0)[:, None]
            else:
                weights = tl.where(tl.where(is_point, choice, -1)[:, None] == token_ids[None, :], LIFT, 0.0)
            weights = tl.trans(narrow(weights, DTYPE))
        else:
            if index is None:
                k = load_tile(points.features, point_segment, start, BLOCK_N)
                scores = assignment_scores(q, k, terms, scale, PRECISION, SWAPPED=True)
                scores -= load_along(lse, point_segment, start, BLOCK_M, BLOCK_N)
                weights = LIFT * tl.exp2(mask_last_tile(scores, end - start))
            else:
                is_chosen = token_ids[:, None] == load_along(index, point_segment, start, BLOCK_M, BLOCK_N).to(tl.int32)
                weights = tl.where(is_chosen & (tl.arange(0, BLOCK_N) < end - start)[None, :], LIFT, 0.0)
        mass = add_weights(mass, weights, DTYPE, PRECISION)
        acc = add_product(acc, weights, load_tile(values, point_segment, start, BLOCK_N), PRECISION)
    store_tile(partial_sums, target, first, scaled(acc, 1 / LIFT))
    store_column(partial_mass, target, first, total_weights(mass) * (1 / LIFT))


@triton.jit(do_not_specialize=["heads", "splits"])
def _gather(
    points: Side,
    tokens: Side,
    token_values: View,
    index: Column,
    out: View,
    scale: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    segment, first, _, token_segment, _, _ = find_work(points.clouds, tokens.clouds, heads, splits, BLOCK_M, BLOCK_N)
    if first < segment.length:
        choice = load_column(index, segment, first, BLOCK_M, 0)
        store_tile(out, segment, first, pick_rows(token_values, token_segment, choice))
