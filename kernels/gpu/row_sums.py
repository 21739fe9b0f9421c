"""Sums along the rows of a tile of scores, kept in forms that need no exchange between threads inside a loop."""

import triton
import triton.language as tl

from pointattn.kernels.gpu import device
from pointattn.kernels.gpu.products import narrow, product

# The interpreter's cost is in its operations, of which a chain of multiply-adds has many.
_CHAINS = tl.constexpr(not device.INTERPRETED)


@triton.jit
def zero_weight_sums(ROWS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """For `add_weights`. All its columns stay equal, and `total_weights` reads them."""
    return tl.full((ROWS, 1 if PRECISION == "tf32x3" else 8), 0, tl.float32)


@triton.jit
def add_weights(sums: tl.tensor, weights: tl.tensor, dtype: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Adds each row's weights, rounded as `add_product` rounds them for values of `dtype`.

    Divided by the sum of the unrounded weights, an average would miss the values' mean by those roundings. A product
    with ones rounds them alike, and leaves the additions to the tensor cores.
    """
    if PRECISION == "tf32x3":
        return sums + tl.sum(weights, 1, keep_dims=True)
    else:
        ones = narrow(tl.full((weights.shape[1], sums.shape[1]), 1, tl.float32), dtype)
        return product(narrow(weights, dtype), ones, sums, PRECISION)


@triton.jit
def total_weights(sums: tl.tensor) -> tl.tensor:
    return tl.sum(sums, 1) * (1 / sums.shape[1])


@triton.jit
def zero_thread_sums(ROWS: tl.constexpr) -> tl.tensor:
    """For `add_terms` and `add_term_products`: one sum for each of the four threads that share a row of a product."""
    return tl.full((ROWS, 4), 0, tl.float32)


@triton.jit
def add_terms(sums: tl.tensor, terms: tl.tensor) -> tl.tensor:
    return sums + tl.sum(_by_thread(terms), 2)


@triton.jit
def add_term_products(sums: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Adds each row's `a * b`, at one multiply-add each. `tl.sum` would add them as a tree, and fuse only half."""
    if not _CHAINS:
        return add_terms(sums, a * b)
    # Joined, both have the layout of the product. Apart, Triton 3.8 moves each piece of one through shared memory.
    pairs = _by_thread(tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1])))
    if PRECISION == "tf32x3":  # one chain of additions over a whole cloud would fall short of float32's accuracy
        return sums + _multiply_add(tl.zeros_like(sums), pairs)
    else:
        return _multiply_add(sums, pairs)


@triton.jit
def _by_thread(tile: tl.tensor) -> tl.tensor:
    """(rows, 4, columns / 4). Tensor cores deal pairs of columns to four threads in turn, so no data moves."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    return tl.reshape(tl.permute(tl.reshape(tile, (ROWS, COLUMNS // 8, 4, 2)), (0, 2, 1, 3)), (ROWS, 4, COLUMNS // 4))


@triton.jit
def _multiply_add(sums: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """Adds the products of the first half of the last axis with its second half."""
    if pairs.shape[2] == 2:
        a, b = tl.split(pairs)
        return tl.fma(a, b, sums)
    else:
        even, odd = tl.split(tl.reshape(pairs, (pairs.shape[0], 4, pairs.shape[2] // 2, 2)))
        return _multiply_add(_multiply_add(sums, even), odd)
