"""The attention engine's backward pass. One kernel serves both sides: it holds a tile of one and streams the other.

Forming the weights once for each side costs two more products than FlashAttention's atomic additions into the
queries' gradient. In return the results repeat bit for bit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu.merge import empty_partials, merge
from pointattn.kernels.gpu.plan import plan_engine
from pointattn.kernels.gpu.presplit import load_streamed
from pointattn.kernels.gpu.products import add_product, inner_products, row_dots, scaled
from pointattn.kernels.gpu.replay import replayed
from pointattn.kernels.gpu.row_sums import add_term_products, add_terms, zero_thread_sums
from pointattn.kernels.gpu.score_tile import (
    LOG2E,
    MASKED,
    Side,
    Terms,
    at_most_zero,
    is_active,
    load_terms,
    load_weights,
    mask_last_tile,
    position_weights,
    score_tile,
    sides,
)
from pointattn.kernels.gpu.segments import Segment, at_least_once, emptied_if, find_work
from pointattn.kernels.gpu.views import (
    Column,
    View,
    dots_with_result,
    if_kept,
    load_along,
    load_column,
    load_tile,
    row_pointers,
    store_column,
    store_tile,
    view,
    zero_tile,
)
from pointattn.scores import Attended, Scores, empty_statistic

# Below this size, rounding a score changes its weight by less than rounding the weight to 16 bits does.
_HUGE = tl.constexpr(2.0**11)


class Upstream(NamedTuple):
    """A kernel argument. The scores' gradient is `weight * (grad_out.value * value_gain + value_shift - delta)`."""

    out: Any  # given this, the queries' pass computes and writes `delta`
    out_residual: Any
    lse: Any
    delta: Any
    lse_residual: Any = None
    grad_lse: Any = None
    # One of each for every key, or neither.
    value_gain: Any = None
    value_shift: Any = None


class SideGradients(NamedTuple):
    """The gradients of one side, and of the values beside the keys. None where there is no such term."""

    features: Any
    v: Any
    gain: Any
    bias: Any
    # For each hidden unit, the scores' gradient summed where it is active. The kernel gets the first unit's column.
    unit_sums: Any


@replayed
def attend_backward(
    scores: Scores, v: Tensor, exp_scores: bool, attended: Attended,
    grad_out: Tensor, grad_lse: Tensor | None, grad_v: Tensor, grads: Scores,
) -> None:  # fmt: skip
    out, out_residual, lse, lse_residual = attended
    # Only a key bias can make the log-sum-exp so much larger than the differences of scores that its rounding shows.
    residual = None if scores.key_bias is None or exp_scores else lse_residual
    upstream = Upstream(*map(view, (out, if_kept(out_residual), lse, empty_statistic(scores.q), residual, grad_lse)))
    score_gradients(scores, v, grad_out, upstream, exp_scores, grad_v, grads)


def score_gradients(
    scores: Scores, v: Tensor, grad_out: Tensor, upstream: Upstream, exp_scores: bool, grad_v: Tensor | None,
    grads: Scores,
) -> None:  # fmt: skip
    """Fills `grads` and, if it is given, `grad_v`: first the queries' side, and then the keys'."""
    queries, keys = sides(scores)
    shared = (upstream, *position_weights(scores), exp_scores)
    of_queries = SideGradients(grads.q, None, grads.query_gain, None, grads.u)
    of_keys = SideGradients(grads.k, grad_v, grads.key_gain, grads.key_bias, grads.t)
    _side_pass(scores, v, (scores.k, v), (view(grad_out), queries, keys, *shared), False, of_queries)
    _side_pass(scores, v, (scores.q, grad_out), (view(v), keys, queries, *shared), True, of_keys)


def _side_pass(
    scores: Scores, v: Tensor, streamed: tuple[Tensor, Tensor], arguments: tuple[Any, ...], holds_keys: bool,
    grads: SideGradients,
) -> None:  # fmt: skip
    plan = plan_engine("backward_keys" if holds_keys else "backward_queries", scores, v, streamed, holds_keys)
    batch, rows, heads, _ = grads.features.shape
    results = grads.features, grads.v
    targets = [x if x is None or plan.splits == 1 else empty_partials(x, plan.splits) for x in results]
    # Each head and split has its own part of the terms' gradients, and the parts are summed afterwards.
    parts = plan.splits * heads
    gain, unit_sums = (
        x if x is None else x.unsqueeze(2) if parts == 1 else x.new_empty((batch, rows, parts, *x.shape[2:]))
        for x in (grads.gain, grads.unit_sums)
    )
    bias = grads.bias if grads.bias is None or plan.splits == 1 else empty_partials(grads.bias, plan.splits)
    first_unit = None if unit_sums is None else unit_sums.select(3, 0)

    gradients = SideGradients(*map(view, (*targets, gain, bias, first_unit)))
    plan.launch(_backward, *plan.stream(*streamed), *arguments, holds_keys, gradients)
    for result, target in zip(results, targets, strict=True):
        if result is not None and plan.splits > 1:
            merge(target, result)
    if bias is not grads.bias:
        torch.sum(bias.unflatten(2, (plan.splits, heads)), 2, out=grads.bias)
    for result, target in ((grads.gain, gain), (grads.unit_sums, unit_sums)):
        if target is not None and parts > 1:
            torch.sum(target, 2, out=result)


@triton.jit(do_not_specialize=["heads", "splits"])
def _backward(
    streamed_features: tl.tuple,
    streamed_partner: tl.tuple,  # the queries' partner is grad_out, and the keys' partner is v
    held_partner: View,
    held: Side,
    streamed: Side,
    upstream: Upstream,
    weight_pointer: tl.tensor,
    HIDDEN: tl.constexpr,
    EXP_SCORES: tl.constexpr,
    HOLDS_KEYS: tl.constexpr,
    grads: SideGradients,
    scale: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    segment, first, target, streamed_segment, begin, end = find_work(
        held.clouds, streamed.clouds, heads, splits, BLOCK_M, BLOCK_N
    )
    if first >= segment.length:
        return
    features = load_tile(held.features, segment, first, BLOCK_M)
    partner = load_tile(held_partner, segment, first, BLOCK_M)
    # The held side runs down the tile, so that the weights feed the next products straight from registers.
    terms, unit_weights = load_terms(held, segment, first, HIDDEN, BLOCK_M, 1), load_weights(weight_pointer, HIDDEN)
    # Where the weights get rounded anyway, the instruction that scales a product also subtracts the log-sum-exp. But a
    # huge score must be rounded just as in the forward pass. If there may be one, that instruction reads the
    # log-sum-exp as 0, from an emptied segment, and a branch subtracts it afterwards.
    FOLDS_LSE: tl.constexpr = PRECISION != "tf32x3" and not EXP_SCORES and held.bias is None and streamed.bias is None
    is_huge = _has_huge(held.bias if HOLDS_KEYS else upstream.lse, segment, first, first + BLOCK_M, BLOCK_M)
    is_huge |= _has_huge(upstream.lse if HOLDS_KEYS else streamed.bias, streamed_segment, begin, end, 1024)
    query_segment = streamed_segment if HOLDS_KEYS else segment
    lse_segment = emptied_if(query_segment, is_huge) if FOLDS_LSE else query_segment
    if HOLDS_KEYS:
        value_map = _load_value_map(upstream, segment, first, BLOCK_M, 1)
    else:
        normalizers = _load_normalizers(upstream, lse_segment, first, BLOCK_M, 1)
        delta = _query_delta(upstream, partner, segment, first, target.head == segment.head)[:, None]

    acc, acc_v = zero_tile(held.features, BLOCK_M), zero_tile(held_partner, BLOCK_M)
    acc_bias, unit_sums = zero_thread_sums(BLOCK_M), ()
    for _ in tl.static_range(HIDDEN):
        unit_sums = unit_sums + (zero_thread_sums(BLOCK_M),)
    for start in range(begin, at_least_once(begin, end), BLOCK_N):
        x = load_streamed(streamed_features, streamed_segment, start, BLOCK_M, BLOCK_N)
        y = load_streamed(streamed_partner, streamed_segment, start, BLOCK_M, BLOCK_N)
        other_terms = load_terms(streamed, streamed_segment, start, HIDDEN, BLOCK_M, BLOCK_N)
        products = inner_products(features, x, PRECISION, SWAPPED=HOLDS_KEYS)
        grad_weights = inner_products(partner, y, PRECISION)
        if HOLDS_KEYS:
            query_terms, key_terms = other_terms, terms
            normalizers = _load_normalizers(upstream, lse_segment, start, BLOCK_M, BLOCK_N)
            delta = load_along(upstream.delta, streamed_segment, start, BLOCK_M, BLOCK_N)
        else:
            query_terms, key_terms = terms, other_terms
            value_map = _load_value_map(upstream, streamed_segment, start, BLOCK_M, BLOCK_N)
        if len(value_map) > 0:
            grad_weights = grad_weights * value_map[0] + value_map[1]
        grad_weights -= delta

        if FOLDS_LSE:
            key_terms = Terms(key_terms.gain, (-normalizers[0],), key_terms.position)
        scores = score_tile(products, query_terms, key_terms, unit_weights, scale)
        if EXP_SCORES:
            inner_weights = tl.exp2(at_most_zero(scores))
            scores, grad_weights = inner_weights * LOG2E, grad_weights * inner_weights
        for part in tl.static_range(0 if FOLDS_LSE else len(normalizers)):
            scores -= normalizers[part]
        if not EXP_SCORES:
            if is_huge:
                if FOLDS_LSE:
                    row = start if HOLDS_KEYS else first
                    scores -= load_along(upstream.lse, query_segment, row, BLOCK_M, BLOCK_N if HOLDS_KEYS else 1)
                scores = at_most_zero(scores)
        weights = tl.exp2(mask_last_tile(scores, end - start))
        grad_scores = weights * grad_weights

        if grads.v is not None:
            acc_v = add_product(acc_v, weights, y, PRECISION)
        if grads.bias is not None:
            acc_bias = add_terms(acc_bias, grad_scores)
        if HIDDEN > 0:
            unit_sums = _add_unit_sums(unit_sums, grad_scores, query_terms.position, key_terms.position, PRECISION)
        if len(other_terms.gain) > 0:
            grad_scores *= other_terms.gain[0]
        acc = add_product(acc, grad_scores, x, PRECISION)

    acc = scaled(acc, scale)
    if grads.gain is not None:
        store_column(grads.gain, target, first, row_dots(acc, load_tile(held.features, segment, first, BLOCK_M)))
        acc = scaled(acc, terms.gain[0])
    store_tile(grads.features, target, first, acc)
    if grads.v is not None:
        store_tile(grads.v, target, first, acc_v)
    if grads.bias is not None:
        store_column(grads.bias, target, first, tl.sum(acc_bias, 1))
    for unit in tl.static_range(HIDDEN):
        pointers = row_pointers(grads.unit_sums, target, first, BLOCK_M) + unit
        tl.store(pointers, tl.sum(unit_sums[unit], 1), tl.arange(0, BLOCK_M) < segment.length - first)


@triton.jit
def _has_huge(column: Column, segment: Segment, begin: tl.tensor, end: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Whether any of some rows holds a huge number other than a mask."""
    peaks = tl.full((ROWS,), 0, tl.float32)
    if column is not None:
        for start in range(begin, end, ROWS):
            numbers = load_column(column, segment, start, ROWS, 0.0)
            peaks = tl.maximum(peaks, tl.where(numbers == MASKED, 0.0, tl.abs(numbers)))
    return tl.max(peaks) > _HUGE


@triton.jit
def _load_normalizers(
    upstream: Upstream, segment: Segment, first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """What to subtract from a query's scores."""
    normalizers = (load_along(upstream.lse, segment, first, ROWS, COLUMNS),)
    if upstream.lse_residual is not None:
        normalizers = normalizers + (load_along(upstream.lse_residual, segment, first, ROWS, COLUMNS),)
    return normalizers


@triton.jit
def _load_value_map(
    upstream: Upstream, segment: Segment, first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    value_map = ()
    if upstream.value_gain is not None:
        value_map = (
            load_along(upstream.value_gain, segment, first, ROWS, COLUMNS),
            load_along(upstream.value_shift, segment, first, ROWS, COLUMNS),
        )
    return value_map


@triton.jit
def _query_delta(
    upstream: Upstream, grad_out: tl.tuple, segment: Segment, first: tl.tensor, is_first_split: tl.tensor
) -> tl.tensor:
    ROWS: tl.constexpr = grad_out[0].shape[0]
    if upstream.out is None:
        delta = load_column(upstream.delta, segment, first, ROWS, 0.0)
    else:
        delta = dots_with_result(grad_out, upstream.out, upstream.out_residual, segment, first)
        if upstream.grad_lse is not None:
            delta -= load_column(upstream.grad_lse, segment, first, ROWS, 0.0) * LOG2E
        if is_first_split:
            store_column(upstream.delta, segment, first, delta)
    return delta


@triton.jit
def _add_unit_sums(
    unit_sums: tl.tuple, grad_scores: tl.tensor, u: tl.tuple, t: tl.tuple, PRECISION: tl.constexpr
) -> tl.tuple:
    result = ()
    for unit in tl.static_range(len(unit_sums)):
        result = result + (add_term_products(unit_sums[unit], grad_scores, is_active(u[unit], t[unit]), PRECISION),)
    return result
