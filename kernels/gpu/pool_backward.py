"""Pooling's backward pass.

With `gain = 1 / divisor` and `shift = grad_mass - gain * grad_pooled.pooled` for each token, the assignment's gradient
is `gain * v.grad_pooled + shift`. That is the gradient of an attention from points to tokens whose values are
`grad_pooled` and whose upstream gradient is v, so the engine's kernel serves for any number of tokens. When they fit
one tile, a single pass over the points does it all.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu.attention_backward import Upstream, score_gradients
from pointattn.kernels.gpu.merge import empty_partials, merge
from pointattn.kernels.gpu.plan import plan_for, plan_one_tile
from pointattn.kernels.gpu.products import add_product, inner_products, narrow, row_dots, scaled
from pointattn.kernels.gpu.replay import replayed
from pointattn.kernels.gpu.score_tile import (
    MASKED,
    Side,
    assignment_scores,
    inverse_or_zero,
    load_terms,
    mask_by_bias,
    mask_last_tile,
    sides,
)
from pointattn.kernels.gpu.segments import Segment, at_least_once, find_work
from pointattn.kernels.gpu.views import (
    Column,
    View,
    dots_with_result,
    if_kept,
    load_along,
    load_column,
    load_tile,
    pick_rows,
    picked_pointers,
    store_column,
    store_tile,
    view,
    zero_tile,
)
from pointattn.scores import Pooled, Scores, empty_statistic


class Saved(NamedTuple):
    """A kernel argument: the forward pass's values and results, and their gradients. `choice` is None if soft."""

    v: Any
    pooled: Any
    grad_pooled: Any
    pooled_residual: Any
    mass: Any
    lse: Any
    choice: Any
    grad_mass: Any


@replayed
def pool_backward(
    scores: Scores, v: Tensor, hard: bool, eps: float, pooled: Pooled,
    grad_pooled: Tensor, grad_mass: Tensor | None, grad_v: Tensor, grads: Scores,
) -> None:  # fmt: skip
    choice = pooled.choice if hard else None
    features = v, pooled.values, grad_pooled, if_kept(pooled.values_residual)
    saved = Saved(*map(view, (*features, pooled.mass, pooled.lse, choice, grad_mass)))
    inputs = *sides(scores), saved
    plan = plan_one_tile("pool_backward_one_tile", scores, v)
    if plan is None:
        gain, shift, delta = (view(empty_statistic(side)) for side in (scores.k, scores.k, scores.q))
        plan_for("pool", scores, v, holds_keys=True, may_split=False).launch(
            _write_value_map, *inputs, eps, gain, shift
        )
        plan = plan_for("backward_queries" if hard else "forward", scores, v, may_split=False)
        plan.launch(_spread, *inputs, gain, shift, view(grad_v), delta)
        upstream = Upstream(None, None, saved.lse, delta, value_gain=gain, value_shift=shift)
        score_gradients(scores, grad_pooled, v, upstream, False, None, grads)
        return

    token_parts = empty_partials(grads.k, plan.splits)
    bias_parts = None if grads.key_bias is None else empty_partials(grads.key_bias, plan.splits)
    plan.launch(_backward_one_tile, *inputs, eps, *map(view, (grad_v, grads.q, token_parts, bias_parts)))
    merge(token_parts, grads.k)
    if bias_parts is not None:
        torch.sum(bias_parts.unflatten(2, (plan.splits, v.shape[2])), 2, out=grads.key_bias)


@triton.jit
def _gain(saved: Saved, mass: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return inverse_or_zero(mass + eps if saved.choice is None else tl.maximum(mass, 1.0))


@triton.jit
def _value_map(saved: Saved, segment: Segment, first: tl.tensor, eps: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    gain = _gain(saved, load_column(saved.mass, segment, first, ROWS, 1.0), eps)
    grad_pooled = load_tile(saved.grad_pooled, segment, first, ROWS)
    shift = -gain * dots_with_result(grad_pooled, saved.pooled, saved.pooled_residual, segment, first)
    if saved.grad_mass is not None:
        shift += load_column(saved.grad_mass, segment, first, ROWS, 0.0)
    return gain, shift


@triton.jit
def _hard_grad_values(
    saved: Saved, segment: Segment, first: tl.tensor, token_segment: Segment, ROWS: tl.constexpr
) -> tl.tuple:
    index = load_column(saved.choice, segment, first, ROWS, 0)
    gain = _gain(saved, tl.load(picked_pointers(saved.mass, token_segment, index)), 0.0)
    return scaled(pick_rows(saved.grad_pooled, token_segment, index), gain[:, None])


@triton.jit(do_not_specialize=["heads", "splits"])
def _write_value_map(
    points: Side,
    tokens: Side,
    saved: Saved,
    eps: tl.tensor,
    gains: Column,
    shifts: Column,
    scale: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    segment, first, _, _, _, _ = find_work(tokens.clouds, points.clouds, heads, splits, BLOCK_M, BLOCK_N)
    gain, shift = _value_map(saved, segment, first, eps, BLOCK_M)
    store_column(gains, segment, first, gain)
    store_column(shifts, segment, first, shift)


@triton.jit(do_not_specialize=["heads", "splits"])
def _spread(
    points: Side,
    tokens: Side,
    saved: Saved,
    gains: Column,
    shifts: Column,
    grad_values: View,
    deltas: Column,
    scale: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The values' gradient, and each point's mean of the assignment's gradient."""
    segment, first, _, token_segment, begin, end = find_work(
        points.clouds, tokens.clouds, heads, splits, BLOCK_M, BLOCK_N
    )
    if first >= segment.length:
        return
    k = load_tile(points.features, segment, first, BLOCK_M)
    lse = load_column(saved.lse, segment, first, BLOCK_M, -MASKED)
    if saved.choice is not None:
        v = load_tile(saved.v, segment, first, BLOCK_M)
    acc, delta = zero_tile(saved.v, BLOCK_M), tl.full((BLOCK_M,), 0, tl.float32)
    for start in range(begin, at_least_once(begin, end), BLOCK_N):
        q = load_tile(tokens.features, token_segment, start, BLOCK_N)
        terms = load_terms(tokens, token_segment, start, 0, BLOCK_M, BLOCK_N)
        weights = tl.exp2(mask_last_tile(assignment_scores(k, q, terms, scale, PRECISION), end - start) - lse[:, None])
        grad_pooled = load_tile(saved.grad_pooled, token_segment, start, BLOCK_N)
        gain = load_along(gains, token_segment, start, BLOCK_M, BLOCK_N)
        grad_weights = load_along(shifts, token_segment, start, BLOCK_M, BLOCK_N)
        if saved.choice is not None:
            grad_weights += gain * inner_products(v, grad_pooled, PRECISION)
        delta += tl.sum(weights * grad_weights, 1)
        if saved.choice is None:  # v's part of the mean follows from this sum, after the loop
            acc = add_product(acc, weights * gain, grad_pooled, PRECISION)
    if saved.choice is None:
        store_column(deltas, segment, first, delta + row_dots(acc, load_tile(saved.v, segment, first, BLOCK_M)))
        store_tile(grad_values, segment, first, acc)
    else:
        store_column(deltas, segment, first, delta)
        store_tile(grad_values, segment, first, _hard_grad_values(saved, segment, first, token_segment, BLOCK_M))


@triton.jit(do_not_specialize=["heads", "splits"])
def _backward_one_tile(
    points: Side,
    tokens: Side,
    saved: Saved,
    eps: tl.tensor,
    grad_values: View,
    grad_points: View,
    token_parts: View,
    bias_parts: Column,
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
    q = load_tile(tokens.features, segment, first, BLOCK_M)
    terms = mask_by_bias(load_terms(tokens, segment, first, 0, BLOCK_N, BLOCK_M), segment.length, BLOCK_M)
    grad_pooled = load_tile(saved.grad_pooled, segment, first, BLOCK_M)
    gain, shift = _value_map(saved, segment, first, eps, BLOCK_M)
    acc_tokens, acc_bias = zero_tile(tokens.features, BLOCK_M), tl.full((BLOCK_N, BLOCK_M), 0, tl.float32)
    for start in range(begin, at_least_once(begin, end), BLOCK_N):
        k = load_tile(points.features, point_segment, start, BLOCK_N)
        v = load_tile(saved.v, point_segment, start, BLOCK_N)
        lse = load_column(saved.lse, point_segment, start, BLOCK_N, -MASKED)
        weights = tl.exp2(assignment_scores(k, q, terms, scale, PRECISION) - lse[:, None])
        shares = weights
        if saved.choice is not None:
            index = load_column(saved.choice, point_segment, start, BLOCK_N, 0).to(tl.int32)
            shares = tl.where(index[:, None] == tl.arange(0, BLOCK_M)[None, :], 1.0, 0.0)
        grad_v = add_product(zero_tile(saved.v, BLOCK_N), shares * gain[None, :], grad_pooled, PRECISION)
        store_tile(grad_values, point_segment, start, grad_v)

        grad_scores = weights * (inner_products(v, grad_pooled, PRECISION) * gain[None, :] + shift[None, :])
        grad_scores -= weights * tl.sum(grad_scores, 1)[:, None]
        if bias_parts is not None:
            acc_bias += grad_scores
        grad_products = narrow(grad_scores * scale, k[0].dtype)
        grad_k = add_product(zero_tile(points.features, BLOCK_N), grad_products, q, PRECISION)
        store_tile(grad_points, point_segment, start, grad_k)
        acc_tokens = add_product(acc_tokens, tl.trans(grad_products), k, PRECISION)
    store_tile(token_parts, target, first, acc_tokens)
    if bias_parts is not None:
        store_column(bias_parts, target, first, tl.sum(acc_bias, 0))
