"""Matrix products at the accuracy that the dtype promises, and arithmetic on the tiles of `views`."""


import torch
import triton
import triton.language as tl

from pointattn.kernels import device

_INTERPRETED = tl.constexpr(device.INTERPRETED)


def precision(dtype: torch.dtype) -> str:
    """float32 takes three TF32 products on tensor cores, unless the user lowered torch's own precision."""
    return "tf32x3" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:
        # The interpreter truncates, where a GPU rounds to the nearest.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000)
        return (rounded >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`sums + a @ b` in float32, for operands of one dtype. `sums` may be None."""
    if _INTERPRETED:  # its products in bfloat16 are wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision=PRECISION)


@triton.jit
def inner_products(rows: tl.tuple, columns: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """`rows @ columns^T`."""
    sums = product(rows[0], tl.trans(columns[0]), None, PRECISION)
    if len(rows) == 2:
        sums = product(rows[1], tl.trans(columns[1]), sums, PRECISION)
    return sums


@triton.jit
def add_product(sums: tl.tuple, weights: tl.tensor, tile: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """`sums + weights @ tile`."""
    weights = narrow(weights, tile[0].dtype)
    result = ()
    for block in tl.static_range(len(tile)):
        result = result + (product(weights, tile[block], sums[block], PRECISION),)
    return result


@triton.jit
def added(sums: tl.tuple, tile: tl.tuple) -> tl.tuple:
    result = ()
    for block in tl.static_range(len(tile)):
        result = result + (sums[block] + tile[block].to(tl.float32),)
    return result


@triton.jit
def scaled(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result = ()
    for block in tl.static_range(len(tile)):
        result = result + (tile[block] * factor,)
    return result


@triton.jit
def row_dots(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Each row of a times the same row of b, in float32."""
    sums = tl.sum(a[0].to(tl.float32) * b[0].to(tl.float32), 1)
    if len(a) == 2:
        sums += tl.sum(a[1].to(tl.float32) * b[1].to(tl.float32), 1)
    return sums
