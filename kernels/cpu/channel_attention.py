"""Channel-wise attention in one launch for each pass: it sums over a cloud's points, and then mixes their channels.

A head's matrices have a row for each source channel (of k and v) and the target channels (of q and the output) along
the lanes, so that the softmax crosses no lanes. The moments are saved in that form: k^T q, then the squares of k and q.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.interfaces import ChannelScores
from pointattn.kernels.cpu.channel_products import (
    add_moments,
    matrix_size,
    mix_rows,
    of_cloud,
    product_cycles,
    step_rows,
    take_buffers,
)
from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.exponentials import exp2
from pointattn.kernels.cpu.features import adjacent
from pointattn.kernels.cpu.grid import Grid, at_head, begin_turn, block_rows, first_item, next_item, open_grid, part_of
from pointattn.kernels.cpu.launch import Kernel, join
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.records import elements, is_given, size, stride
from pointattn.kernels.cpu.spans import cloud_span
from pointattn.kernels.cpu.tiles import fill, floats, load_rows, row_width, rows_to_lanes, sum_each_vector
from pointattn.kernels.cpu.vectors import (
    LANES,
    Vector,
    fma,
    full,
    load,
    maximum,
    square_root,
    store,
    sum_of_lanes,
    where,
)
from pointattn.reference.channel import NORM_FLOOR
from pointattn.scores import LOG2E


class Forward(NamedTuple):
    grid: Grid
    scores: ChannelScores
    v: Tensor
    moments: Tensor
    out: Tensor


class Backward(NamedTuple):
    grid: Grid
    scores: ChannelScores
    v: Tensor
    moments: Tensor
    grad_out: Tensor
    grad_weights: Tensor  # v^T grad_out, which the first pass sums
    grad_q: Tensor
    grad_k: Tensor
    grad_v: Tensor
    grad_scale: Tensor | None


def attend(scores: ChannelScores, v: Tensor, moments: Tensor, out: Tensor) -> None:
    call = Forward(*_inputs(scores, v), moments.transpose(1, 2), out)
    _forward(call, product_cycles(v, v, 2), moments, out)


def attend_backward(
    scores: ChannelScores, v: Tensor, moments: Tensor, grad_out: Tensor,
    grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, grad_scale: Tensor | None,
) -> None:  # fmt: skip
    clouds, heads, _, dim = moments.shape
    grad_weights = moments.new_empty_strided((clouds, dim, heads, dim), (heads * dim * dim, dim, dim * dim, 1))
    inputs = *_inputs(scores, v), moments.transpose(1, 2), adjacent(grad_out)
    results = grad_weights, grad_q, grad_k, grad_v
    _backward(Backward(*inputs, *results, grad_scale), product_cycles(v, v, 4), *results)


def _inputs(scores: ChannelScores, v: Tensor) -> tuple[Grid, ChannelScores, Tensor]:
    q, k = adjacent(scores.q), adjacent(scores.k)
    dropout = None if scores.dropout is None else adjacent(scores.dropout.permute(0, 3, 1, 2))
    if q is not scores.q or k is not scores.k or dropout is not None:
        scores = scores._replace(q=q, k=k, dropout=dropout)
    return Grid(1, v, scores.bounds, block_rows(v), passes=2), scores, adjacent(v)


@Kernel
def _forward(call: Forward) -> None:
    worker, scores, heads, each = join(call), call.scores, size(call.v, 2), matrix_size(call.v, call.v)
    turns, _ = open_grid(worker, call.grid)
    matrices, spare, buffers = floats(worker, heads * each), floats(worker, each), take_buffers(worker, call.v, call.v)

    item, loaded_cloud = first_item(worker, call.grid), -1
    while item.cloud >= 0:
        if not item.is_second_pass:
            add_moments(call.moments, scores.k, scores.q, 2 * scores.unit_norm, item, turns, matrices, buffers)
        else:
            begin_turn(turns, item)
            for head in range(heads if item.cloud != loaded_cloud else 0):
                _softmax(matrices + head * each, spare, scores, call.moments, item.cloud, head)
                _drop(matrices + head * each, spare, scores, item.cloud, head)
            for start in range(0, item.queries.rows, step_rows(call.v, call.v)):
                for head in range(heads):
                    block = at_head(part_of(item.queries, start, step_rows(call.v, call.v)), head)
                    mix_rows(call.out, call.v, matrices + head * each, False, scores.q, block, buffers)
            loaded_cloud = item.cloud
        item = next_item(worker, call.grid, item)


@Kernel
def _backward(call: Backward) -> None:
    worker, scores, heads, each = join(call), call.scores, size(call.v, 2), matrix_size(call.v, call.v)
    turns, _ = open_grid(worker, call.grid)
    matrices, spare, buffers = (
        floats(worker, 3 * heads * each),
        floats(worker, 2 * each),
        take_buffers(worker, call.v, call.v),
    )

    item, loaded_cloud = first_item(worker, call.grid), -1
    while item.cloud >= 0:
        if not item.is_second_pass:
            add_moments(call.grad_weights, call.v, call.grad_out, 0, item, turns, matrices, buffers)
        else:
            begin_turn(turns, item)
            for head in range(heads if item.cloud != loaded_cloud else 0):
                own = matrices + 3 * head * each
                _differentiate(own, own + each, own + 2 * each, spare, call, item.cloud, head, item.queries.is_first)
            for start in range(0, item.queries.rows, step_rows(call.v, call.v)):
                for head in range(heads):
                    block, own = (
                        at_head(part_of(item.queries, start, step_rows(call.v, call.v)), head),
                        matrices + 3 * head * each,
                    )
                    mix_rows(call.grad_q, scores.k, own, scores.unit_norm, scores.q, block, buffers)
                    mix_rows(call.grad_k, scores.q, own + each, scores.unit_norm, scores.k, block, buffers)
                    mix_rows(call.grad_v, call.grad_out, own + 2 * each, False, scores.q, block, buffers)
            loaded_cloud = item.cloud
        item = next_item(worker, call.grid, item)


@inline
def _scale(scores: ChannelScores, head: int) -> float:
    if is_given(scores.head_scale):
        return elements(scores.head_scale, np.float32)[head * stride(scores.head_scale, 0)]
    return scores.scale


@jit
def _softmax(weights: Pointer, logits: Pointer, scores: ChannelScores, moments: Tensor, cloud: int, head: int) -> None:
    """Fills a head's weights, and its logits before the scale. The inverse lengths of k and q follow the logits."""
    dim, width, scale = size(scores.q, 3), row_width(scores.q), _scale(scores, head)
    load_rows(logits, moments, of_cloud(cloud, size(moments, 1), head))
    inverses = logits + dim * width
    for at in range(0, 2 * width, LANES):
        store(
            inverses,
            at,
            1.0 / square_root(maximum(NORM_FLOOR**2, load(inverses, at))) if scores.unit_norm else full(1, np.float32),
        )
    for lane in range(0, width, LANES):
        inverse_q, row_max, total = load(inverses, width + lane), full(-np.inf, np.float32), full(0, np.float32)
        for row in range(dim):
            logit = load(logits, row * width + lane) * inverses[row] * inverse_q
            store(logits, row * width + lane, logit)
            row_max = maximum(logit * scale, row_max)
        for at in range(lane, dim * width, width):
            weight = exp2((load(logits, at) * scale - row_max) * LOG2E)
            store(weights, at, weight)
            total += weight
        inverse = 1.0 / total
        for at in range(lane, dim * width, width):
            store(weights, at, load(weights, at) * inverse)


@jit
def _drop(matrix: Pointer, spare: Pointer, scores: ChannelScores, cloud: int, head: int) -> None:
    if is_given(scores.dropout):
        load_rows(spare, scores.dropout, of_cloud(cloud, size(scores.q, 3), head))
        for at in range(0, size(scores.q, 3) * row_width(scores.q), LANES):
            store(matrix, at, load(matrix, at) * load(spare, at))


@jit
def _differentiate(
    to_q: Pointer, to_k: Pointer, to_v: Pointer, spare: Pointer, call: Backward, cloud: int, head: int, is_first: bool
) -> None:
    """Fills the matrices, and their shifts, that turn k, q and grad_out into the gradients of q, k and v."""
    scores, dim, width = call.scores, size(call.v, 3), row_width(call.v)
    weights, logits, grad = spare, spare + matrix_size(call.v, call.v), to_q
    _softmax(weights, logits, scores, call.moments, cloud, head)
    load_rows(grad, call.grad_weights, of_cloud(cloud, dim, head))
    _drop(grad, to_k, scores, cloud, head)
    # One point's channels are just signs, and their gradient would be all rounding.
    is_constant = scores.unit_norm and cloud_span(call.v, scores.bounds, cloud).rows == 1
    scale, grad_scale = np.float32(0) if is_constant else _scale(scores, head), full(0, np.float32)
    inverses, along_k = logits + dim * width, to_v
    fill(along_k, 0, 1, width * LANES, 0.0)
    for lane in range(0, width, LANES):
        inverse_q, mean, along_q = load(inverses, width + lane), full(0, np.float32), full(0, np.float32)
        for at in range(lane, dim * width, width):
            mean = fma(load(weights, at), load(grad, at), mean)
        for row in range(dim):
            at = row * width + lane
            grad_logit = load(weights, at) * (load(grad, at) - mean)
            along = grad_logit * load(logits, at)
            along_q += along
            store(along_k, row * LANES, load(along_k, row * LANES) + along)
            store(grad, at, grad_logit * scale * inverses[row] * inverse_q)
        grad_scale += along_q
        store(to_q, width * width + lane, _length_gradient(along_q * scale, inverse_q))
    if scores.unit_norm:
        sum_each_vector(along_k, dim)
        for lane in range(0, width, LANES):
            store(to_k, width * width + lane, _length_gradient(load(along_k, lane) * scale, load(inverses, lane)))
    if is_given(call.grad_scale) and is_first:
        elements(call.grad_scale, np.float32)[cloud * stride(call.grad_scale, 0) + head] = sum_of_lanes(grad_scale)
    _drop(weights, logits, scores, cloud, head)
    rows_to_lanes(to_k, width, grad, width, dim)
    rows_to_lanes(to_v, width, weights, width, dim)


@inline
def _length_gradient(along: Vector, inverse_length: Vector) -> Vector:
    """The multiple of a channel that its gradient gains through its length, or 0 if the floor stood in for that."""
    return where(inverse_length >= 1 / NORM_FLOOR, 0.0, along * inverse_length * inverse_length * -1.0)
