"""Matrix products at the accuracy that the dtype promises, and arithmetic on the tiles of `views`."""

import torch
import triton
import triton.language as tl

from pointattn.kernels.gpu import device

_INTERPRETED = tl.constexpr(device.INTERPRETED)


def precision(dtype: torch.dtype) -> str:
    """float32 takes three products on tensor cores, unless the user lowered torch's own precision.

    `product` leaves those three to Triton. The products of tiles form them from float16 halves instead, which takes
    half the time on tensor cores and no transposition in shared memory.
    """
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
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores drop the low 13 bits of float32, which is four times less exact than rounding as cuBLAS does."""
    if _INTERPRETED:
        return tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)
    else:
        return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`acc + a @ b` in float32, for operands of one dtype. `acc` may be None."""
    if a.dtype == tl.float32 and PRECISION == "tf32":
        a, b = _round_to_tf32(a), _round_to_tf32(b)
    if _INTERPRETED:  # its products in bfloat16 are wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def to_halves(tile: tl.tuple) -> tl.tuple:
    """A float32 tile as `(high + low) * factor`: two tiles in float16, and a power of two for each row.

    The factor lifts the row's peak to 2^14, so that the low half stays clear of float16's underflow.
    """
    peak = tl.max(tl.abs(tile[0]), 1)
    if len(tile) == 2:
        peak = tl.maximum(peak, tl.max(tl.abs(tile[1]), 1))
    exponent = tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 15) - 14
    lift = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    high, low = (), ()
    for block in tl.static_range(len(tile)):
        lifted = tile[block] * lift[:, None]
        leading = lifted.to(tl.float16)
        high, low = high + (leading,), low + ((lifted - leading.to(tl.float32)).to(tl.float16),)
    return high, low, (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _streamed_halves(tile: tl.tuple) -> tl.tuple:
    """The halves of a right operand, with its factors across the columns of the scores."""
    if len(tile) == 3:  # `presplit` has cut it already; a tile has at most two blocks
        return tile
    else:
        high, low, factor = to_halves(tile)
        return high, low, factor[None, :]


@triton.jit
def _add_inner_products(acc: tl.tensor, rows: tl.tuple, columns: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    acc = product(rows[0], tl.trans(columns[0]), acc, PRECISION)
    if len(rows) == 2:
        acc = product(rows[1], tl.trans(columns[1]), acc, PRECISION)
    return acc


@triton.jit
def inner_products(
    rows: tl.tuple, columns: tl.tuple, PRECISION: tl.constexpr, SWAPPED: tl.constexpr = False
) -> tl.tensor:
    """`rows @ columns^T`. With SWAPPED it is rounded as `columns @ rows^T` would be."""
    if PRECISION == "tf32x3":
        a_high, a_low, a_factor = to_halves(rows)
        b_high, b_low, b_factor = _streamed_halves(columns)
        if SWAPPED:
            acc = _add_inner_products(_add_inner_products(None, a_high, b_low, "tf32"), a_low, b_high, "tf32")
        else:
            acc = _add_inner_products(_add_inner_products(None, a_low, b_high, "tf32"), a_high, b_low, "tf32")
        return _add_inner_products(acc, a_high, b_high, "tf32") * a_factor[:, None] * b_factor
    else:
        return _add_inner_products(None, rows, columns, PRECISION)


@triton.jit
def add_product(acc: tl.tuple, weights: tl.tensor, tile: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """`acc + weights @ tile`."""
    result = ()
    if PRECISION == "tf32x3":
        b_high, b_low, b_factor = _streamed_halves(tile)
        a_high, a_low, factor = to_halves((weights * b_factor,))
        for block in tl.static_range(len(acc)):
            part = product(a_high[0], b_low[block], product(a_low[0], b_high[block], None, "tf32"), "tf32")
            # Tensor cores truncate as they add, so the long sum stays outside them.
            result = result + (acc[block] + product(a_high[0], b_high[block], part, "tf32") * factor[:, None],)
    else:
        weights = narrow(weights, tile[0].dtype)
        for block in tl.static_range(len(tile)):
            result = result + (product(weights, tile[block], acc[block], PRECISION),)
    return result


@triton.jit
def added(acc: tl.tuple, tile: tl.tuple) -> tl.tuple:
    result = ()
    for block in tl.static_range(len(tile)):
        result = result + (acc[block] + tile[block].to(tl.float32),)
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
    dots = tl.sum(a[0].to(tl.float32) * b[0].to(tl.float32), 1)
    if len(a) == 2:
        dots += tl.sum(a[1].to(tl.float32) * b[1].to(tl.float32), 1)
    return dots
