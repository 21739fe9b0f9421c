"""Pooling's forward pass. When all tokens fit one tile, assigning and pooling are a single pass over the points."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu.clouds import Place, find_work
from pointattn.kernels.gpu.merge import empty_partials, merge
from pointattn.kernels.gpu.plan import Plan, plan_for, plan_one_tile
from pointattn.kernels.gpu.products import add_product, narrow, scaled
from pointattn.kernels.gpu.score_tile import (
    MASKED,
    Side,
    assignment_scores,
    inverse_or_zero,
    load_terms,
    log_sum_exp,
    mask_last_tile,
    sides,
    softmax_step,
)
from pointattn.kernels.gpu.views import (
    Column,
    View,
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


def pool(scores: Scores, v: Tensor, hard: bool, eps: float, pooled: Pooled) -> None:
    out, mass, lse, index = pooled
    points_and_tokens, assignment = sides(scores), (view(lse), view(index) if hard else None)
    plan = plan_one_tile("pool_one_tile", scores, v)
    assigns = plan is not None
    if plan is None:
        plan_for("forward", scores, v, may_split=False).launch(_assign, *points_and_tokens, *assignment)
        plan = plan_for("pool", scores, v, holds_keys=True)
    sums, masses = _partial_sums(plan, points_and_tokens, v, out, assignment, assigns)
    merge(sums, out, masses, statistics=(mass,), eps=0.0 if hard else eps, least_divisor=1.0 if hard else 0.0)


def scatter(scores: Scores, values: Tensor, choice: Tensor, out: Tensor) -> None:
    plan = plan_for("pool", scores, values, holds_keys=True)
    merge(_partial_sums(plan, sides(scores), values, out, (None, view(choice)), assigns=False)[0], out)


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
def _first_largest(scores: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Each row's first column that holds `top`, or 0 in a row of NaN."""
    COLUMNS: tl.constexpr = scores.shape[1]
    return tl.min(tl.where(scores == top[:, None], tl.arange(0, COLUMNS)[None, :], COLUMNS), 1) % COLUMNS


@triton.jit
def _store_assignment(
    lse: Column,
    index: Column,
    place: Place,
    first: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    choice: tl.tensor,
    tokens: tl.tensor,
) -> None:
    store_column(lse, place, first, log_sum_exp(top, total)[0])
    if index is not None:
        store_column(index, place, first, tl.where(choice < tokens, choice, 0))


@triton.jit(do_not_specialize=["heads", "splits"])
def _assign(
    points: Side,
    tokens: Side,
    lse: Column,
    index: Column,
    scale: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each point's log-sum-exp over the tokens and, with `index`, its likeliest token."""
    place, first, _, token_place, begin, end = find_work(points.clouds, tokens.clouds, heads, splits, HELD, STEP)
    if first >= place.length:
        return
    k = load_tile(points.features, place, first, HELD)
    top, total = tl.full((HELD,), MASKED, tl.float32), tl.full((HELD,), 0, tl.float32)
    choice = tl.full((HELD,), 0, tl.int32)
    for start in range(begin, end, STEP):
        q, terms = (
            load_tile(tokens.features, token_place, start, STEP),
            load_terms(tokens, token_place, start, 0, HELD, STEP),
        )
        scores = mask_last_tile(assignment_scores(k, q, terms, scale, PRECISION), end - start)
        step = softmax_step(scores, top, total)
        if index is not None:
            choice = tl.where(step[2] > top, start + _first_largest(scores, step[2]), choice)
        top, total = step[2], step[3]
    _store_assignment(lse, index, place, first, top, total, choice, end)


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
    HELD: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    place, first, target, point_place, begin, end = find_work(tokens.clouds, points.clouds, heads, splits, HELD, STEP)
    if first >= place.length:
        return
    # Lifts small weights clear of float16's underflow: a token that no point favours is still their mean.
    LIFT: tl.constexpr = 2.0**15 if values.pointer.dtype.element_ty == tl.float16 else 1.0
    q, token_ids = load_tile(tokens.features, place, first, HELD), first + tl.arange(0, HELD)
    # A softmax is cheapest with the tokens across the tile, and the product with the values with the tokens down it.
    terms = load_terms(tokens, place, first, 0, STEP if ASSIGNS else HELD, HELD if ASSIGNS else 1)
    sums, mass = zero_tile(values, HELD), tl.full((STEP, HELD) if ASSIGNS else (HELD,), 0, tl.float32)
    for start in range(begin, end, STEP):
        if ASSIGNS:
            k = load_tile(points.features, point_place, start, STEP)
            scores = mask_last_tile(assignment_scores(k, q, terms, scale, PRECISION), place.length)
            nothing = tl.full((STEP,), MASKED, tl.float32)
            weights, _, top, total = softmax_step(scores, nothing, tl.full((STEP,), 0, tl.float32))
            choice = _first_largest(scores, top)
            _store_assignment(lse, index, point_place, start, top, total, choice, place.length)
            is_point = tl.arange(0, STEP) < end - start
            if index is None:
                weights *= tl.where(is_point, LIFT * inverse_or_zero(total), 0.0)[:, None]
            else:
                weights = tl.where(tl.where(is_point, choice, -1)[:, None] == token_ids[None, :], LIFT, 0.0)
            mass += weights
            weights = tl.trans(narrow(weights, values.pointer.dtype.element_ty))
        else:
            if index is None:
                k = load_tile(points.features, point_place, start, STEP)
                scores = assignment_scores(q, k, terms, scale, PRECISION, SWAPPED=True)
                scores -= load_along(lse, point_place, start, HELD, STEP)
                weights = LIFT * tl.exp2(mask_last_tile(scores, end - start))
            else:
                is_chosen = token_ids[:, None] == load_along(index, point_place, start, HELD, STEP).to(tl.int32)
                weights = tl.where(is_chosen & (tl.arange(0, STEP) < end - start)[None, :], LIFT, 0.0)
            mass += tl.sum(weights, 1)
        sums = add_product(sums, weights, load_tile(values, point_place, start, STEP), PRECISION)
    store_tile(partial_sums, target, first, scaled(sums, 1 / LIFT))
    store_column(partial_mass, target, first, (tl.sum(mass, 0) if ASSIGNS else mass) * (1 / LIFT))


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
    HELD: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    place, first, _, token_place, _, _ = find_work(points.clouds, tokens.clouds, heads, splits, HELD, STEP)
    if first < place.length:
        store_tile(out, place, first, pick_rows(token_values, token_place, load_column(index, place, first, HELD, 0)))
