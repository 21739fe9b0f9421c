"""Exponentials and logarithms of vectors, to about one rounding of float32."""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from pointattn.kernels.cpu.compiler import inline
from pointattn.kernels.cpu.vectors import Vector, bitcast, fma, maximum, where


def _fitted(function: Callable[[np.ndarray], np.ndarray], terms: int, domain: tuple[float, float]) -> tuple[float, ...]:
    """The polynomial through the function's values at Chebyshev's nodes, highest power first."""
    polynomial = Chebyshev.interpolate(function, terms - 1, domain).convert(kind=Polynomial)
    return tuple(map(float, polynomial.coef[::-1]))


_EXP2 = (*_fitted(lambda x: np.expm1(x * math.log(2)) / x, 6, (-0.5, 0.5)), 1.0)
_EXPM1 = _fitted(lambda x: np.expm1(x) / x, 7, (0, 1))
_ATANH = tuple(2 / math.log(2) / power for power in (9, 7, 5, 3, 1))
# Adding this rounds a float32 to an integer, and leaves that integer's exponent field in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_ROOT_OF_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))


@inline
def _polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    value = fma(coefficients[0], x, coefficients[1])
    for power in range(2, len(coefficients)):
        value = fma(value, x, coefficients[power])
    return value


@inline
def exp2(x: Vector) -> Vector:
    """For x up to 127. It is 0 below -126.5, and NaN for NaN."""
    x = maximum(-127.0, x)
    rounded = x + _ROUNDER
    return _polynomial(_EXP2, x - (rounded - _ROUNDER)) * bitcast(bitcast(rounded, np.int32) << 23, np.float32)


@inline
def expm1(x: Vector) -> Vector:
    """`e^x - 1`, for x from 0 to 1."""
    return _polynomial(_EXPM1, x) * x


@inline
def log2_in_parts(x: Vector) -> tuple[Vector, Vector]:
    """The logarithm of a normal, positive x as a whole number and a fraction from -0.5 to 0.5. NaN gives NaN."""
    exponent = bitcast(x, np.int32) - _ROOT_OF_HALF_BITS >> 23
    mantissa = where(x == x, bitcast(bitcast(x, np.int32) - (exponent << 23), np.float32), x)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    whole = bitcast(exponent + 0x4B400000, np.float32) - 1.5 * 2**23  # the integer, in the low bits of 1.5 * 2^23
    return whole, _polynomial(_ATANH, ratio * ratio) * ratio
