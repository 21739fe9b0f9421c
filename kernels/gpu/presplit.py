"""Cutting the streamed float32 features into float16 halves once, so that no program's loop has to."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu import device
from pointattn.kernels.gpu.products import to_halves
from pointattn.kernels.gpu.segments import Clouds, Segment, clouds_of, count_tiles, find_tile
from pointattn.kernels.gpu.views import View, load_along, load_tile, store_column, store_tile, view
from pointattn.scores import empty_statistic

_ROWS = 16


class Halves(NamedTuple):
    """A kernel argument that stands in for a `View` of float32 features. See `products.to_halves`."""

    high: Any
    low: Any
    factor: Any


def presplit(features: Tensor, partner: Tensor) -> tuple[Halves, Halves]:
    """The halves of two tensors that differ only in width, from one launch."""
    first, second, heads = _empty_halves(features), _empty_halves(partner), features.shape[2]
    arguments = view(features), first, view(partner), second, clouds_of(features, None), heads, _ROWS
    device.launch(_presplit, count_tiles(features, None, _ROWS) * heads, features.device, *arguments, num_warps=4)
    return first, second


def _empty_halves(features: Tensor) -> Halves:
    high, low = (features.new_empty(features.shape, dtype=torch.float16) for _ in range(2))
    return Halves(view(high), view(low), view(empty_statistic(features)))


@triton.jit(do_not_specialize=["heads"])
def _presplit(
    features: View,
    feature_halves: Halves,
    partner: View,
    partner_halves: Halves,
    clouds: Clouds,
    heads: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    segment, first = find_tile(clouds, tl.program_id(0) // heads, tl.program_id(0) % heads, ROWS)
    _store_halves(feature_halves, segment, first, load_tile(features, segment, first, ROWS))
    _store_halves(partner_halves, segment, first, load_tile(partner, segment, first, ROWS))


@triton.jit
def _store_halves(target: Halves, segment: Segment, first: tl.tensor, tile: tl.tuple) -> None:
    high, low, factor = to_halves(tile)
    store_tile(target.high, segment, first, high)
    store_tile(target.low, segment, first, low)
    store_column(target.factor, segment, first, factor)


@triton.jit
def load_streamed(
    source: tl.tuple, segment: Segment, first: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """BLOCK_N rows of a `View` or of `Halves`, as the right operand of `inner_products` and `add_product`."""
    if len(source) == 3:
        high, low = load_tile(source.high, segment, first, BLOCK_N), load_tile(source.low, segment, first, BLOCK_N)
        return high, low, load_along(source.factor, segment, first, BLOCK_M, BLOCK_N)
    else:
        return load_tile(source, segment, first, BLOCK_N)
