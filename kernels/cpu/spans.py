"""Where each cloud lies, in dense and packed batches alike."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.launch import BAD_BOUNDS, Worker, fail
from pointattn.kernels.cpu.records import INT64, dtype_of, elements, is_given, size, stride


class Span(NamedTuple):
    """Consecutive rows of a (batch, rows, ...) tensor."""

    batch: int  # 0 if packed
    start: int
    rows: int


@inline
def count_clouds(tensor: Tensor, bounds: Tensor | None) -> int:
    return size(bounds, 0) - 1 if is_given(bounds) else size(tensor, 0)


@inline
def cloud_span(tensor: Tensor, bounds: Tensor | None, cloud: int) -> Span:
    if is_given(bounds):
        edges, step = elements(bounds, np.int64), stride(bounds, 0)
        return Span(0, edges[cloud * step], edges[(cloud + 1) * step] - edges[cloud * step])
    return Span(cloud, 0, size(tensor, 1))


@jit
def longest_cloud(worker: Worker, tensor: Tensor, bounds: Tensor | None) -> int:
    """The most rows in a cloud. Every kernel calls it before its first task, since it also checks the bounds."""
    if not is_given(bounds):
        return size(tensor, 1)
    if dtype_of(bounds) != INT64:
        fail(worker, BAD_BOUNDS)
        return 0
    longest = end = 0
    for cloud in range(size(bounds, 0) - 1):
        span = cloud_span(tensor, bounds, cloud)
        if span.start != end or not 0 <= span.rows <= size(tensor, 1) - end:
            fail(worker, BAD_BOUNDS)
            return 0
        longest, end = max(longest, span.rows), end + span.rows
    if end != size(tensor, 1):
        fail(worker, BAD_BOUNDS)
    return longest


@inline
def offset_of(tensor: Tensor, span: Span) -> int:
    """Of the span's first row, in elements."""
    return span.batch * stride(tensor, 0) + span.start * stride(tensor, 1)
