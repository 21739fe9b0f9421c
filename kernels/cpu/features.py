"""Reading and writing the channels of float32, bfloat16 and float16 tensors. Kernels compute in float32."""

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline
from pointattn.kernels.cpu.pointers import prefetch
from pointattn.kernels.cpu.records import BFLOAT16, FLOAT32, dtype_of, elements
from pointattn.kernels.cpu.vectors import (
    Vector,
    bitcast,
    from_float16,
    load_first,
    resize,
    store_first,
    to_float16,
    where,
)


def adjacent(features: Tensor) -> Tensor:
    """The tensor as it lies, or a copy if its channels are not adjacent. Call it before the launch."""
    if features.stride(-1) == 1 or features.shape[-1] == 1:
        return features
    return features.new_empty(features.shape).copy_(features)


@inline
def read_channels(features: Tensor, offset: int, count: int) -> Vector:
    """At most `count` adjacent elements. The other lanes are 0."""
    if dtype_of(features) == FLOAT32:
        return load_first(elements(features, np.float32), offset, count)
    return widen(features, load_first(elements(features, np.uint16), offset, count))


@inline
def prefetch_channels(features: Tensor, offset: int) -> None:
    prefetch(elements(features, np.uint16), offset * 2 if dtype_of(features) == FLOAT32 else offset)


@inline
def write_channels(features: Tensor, offset: int, count: int, x: Vector) -> None:
    """Writes at most `count` adjacent elements, rounded to the nearest."""
    if dtype_of(features) == FLOAT32:
        store_first(elements(features, np.float32), offset, count, x)
    else:
        store_first(elements(features, np.uint16), offset, count, narrow(features, x))


@inline
def widen(features: Tensor, bits: Vector) -> Vector:
    """From the bits of the tensor's 16-bit dtype."""
    return bitcast(resize(bits, np.int32) << 16, np.float32) if dtype_of(features) == BFLOAT16 else from_float16(bits)


@inline
def narrow(features: Tensor, x: Vector) -> Vector:
    """The bits of the nearest number in the tensor's 16-bit dtype."""
    if dtype_of(features) == BFLOAT16:
        wide = bitcast(x, np.int32)
        return resize(where(x == x, wide + 0x7FFF + (wide >> 16 & 1), 0x7FC00000) >> 16, np.uint16)
    return to_float16(x)
