"""Array maths that is written once and runs as one fused loop on either device."""

import functools
from collections.abc import Callable
from typing import Any

from numba import prange

from mpitrain import ops
from mpitrain.ops.base import Array

__all__ = ["add_scaled", "difference", "divide", "elementwise", "prange"]


def elementwise(function: Any) -> Callable[..., None]:
    """Compile a function over flat arrays: with Numba for NumPy's, as a CUDA kernel for CuPy's.

    Its body is some assignments to local numbers, then one `for i in prange(array.size)`. It may
    use arithmetic, comparisons, conditional expressions, `abs`, `min`, `max` and `math.sqrt`, and
    `if array is not None:` around what needs an optional array. Numbers passed in take the type of
    the first array. On the CPU a literal widens the sum it is in to float64, so keep literals out
    of hot loops.
    """

    @functools.wraps(function)
    def run(*arguments: Any) -> None:
        ops.of(arguments[0]).run_elementwise(function, arguments)

    return run


@elementwise
def add_scaled(out: Array, x: Array, scale: float) -> None:
    for i in prange(out.size):
        out[i] += scale * x[i]


@elementwise
def divide(out: Array, x: Array, divisor: float) -> None:
    for i in prange(out.size):
        out[i] = x[i] / divisor


@elementwise
def difference(out: Array, x: Array, y: Array, divisor: float) -> None:
    for i in prange(out.size):
        out[i] = (x[i] - y[i]) / divisor
