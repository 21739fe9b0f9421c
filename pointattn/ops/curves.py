"""The position of a voxel along a space-filling curve, in a few whole-tensor operations on any device."""

import functools
import itertools

import torch
from torch import Tensor

from pointattn.ops.operator import Operator

BITS = 16  # of each axis
_SPREADS = ((16, 0x0000FF0000FF), (8, 0x00F00F00F00F), (4, 0x0C30C30C30C3), (2, 0x249249249249))
_LEVELS = 4  # of the octree, which one look-up in the Hilbert table descends
_CHUNK = 8**_LEVELS

# How the Hilbert curve lies in a cube: for each of its own axes, the grid's axis and whether it is mirrored.
Orientation = tuple[tuple[int, int], ...]


def curve_codes(grid: Tensor, hilbert: bool) -> Tensor:
    """(rows,) int64, from (rows, 3) integers of 0 to 2^BITS - 1."""
    spread = grid.long()
    for shift, mask in _SPREADS:  # each step moves half of the bits, until two zeros lie between any two
        spread = (spread << shift).bitwise_or_(spread).bitwise_and_(mask)
    x, y, z = spread.unbind(1)
    z_codes = z.add(y, alpha=2).add_(x, alpha=4)
    if not hilbert:
        return z_codes
    # A table that is built while ONNX is being traced holds no values, and must stay out of the cache.
    table = (_hilbert_table.__wrapped__ if torch.compiler.is_compiling() else _hilbert_table)(grid.device)
    codes, entry = torch.zeros_like(z_codes), z_codes.new_zeros(())
    for shift in reversed(range(0, 3 * BITS, 3 * _LEVELS)):
        entry = table.index_select(0, (entry & -_CHUNK) | ((z_codes >> shift) & (_CHUNK - 1)))
        codes = (entry & (_CHUNK - 1)).add(codes, alpha=_CHUNK)
    return codes


@functools.cache
def _hilbert_table(device: torch.device) -> Tensor:
    """Maps `orientation * _CHUNK + Z code` within a cube to `orientation there * _CHUNK + Hilbert code`."""
    mirrors = list(itertools.product((0, 1), repeat=3))
    orientations = [tuple(zip(axes, m, strict=True)) for axes in itertools.permutations(range(3)) for m in mirrors]
    steps = [[_descend(orientation, octant) for octant in range(8)] for orientation in orientations]
    digits = torch.tensor([[digit for digit, _ in row] for row in steps], device="cpu")
    inner = torch.tensor([[orientations.index(child) for _, child in row] for row in steps], device="cpu")
    codes, states = digits, inner
    for _ in range(_LEVELS - 1):
        codes, states = (8 * codes[..., None] + digits[states]).flatten(1), inner[states].flatten(1)
    return (states * _CHUNK + codes).flatten().to(device, torch.int32)


def _descend(orientation: Orientation, octant: int) -> tuple[int, Orientation]:
    """One level of Skilling's algorithm: when the curve visits an octant, and how it lies within it."""
    axes, digit = list(orientation), 0
    parity = sum(mirrored for _, mirrored in orientation) % 2  # every 1 in the Gray code so far has mirrored one axis
    for own, (axis, mirrored) in enumerate(orientation):
        bit = (octant >> (2 - axis) & 1) ^ mirrored
        parity ^= bit
        digit = 2 * digit + parity
        if bit:
            axes[0] = (axes[0][0], 1 - axes[0][1])
        else:
            axes[0], axes[own] = axes[own], axes[0]
    return digit, tuple(axes)


CURVE_CODES = Operator(
    curve_codes, lambda grid, hilbert: grid.new_empty(grid.shape[0], dtype=torch.int64), formula=curve_codes
)
