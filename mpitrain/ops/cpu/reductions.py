"""Sums and norms. Their order is fixed, so a run repeats bit for bit."""

from typing import Any

import numpy as np
from numba import float32, prange

from mpitrain.ops.cpu.compile import Kernel, inlined, serial, share

# Short runs are summed in the array's own type, and their sums in float64.
_RUN = 4096


@inlined
def _squares(x: np.ndarray, minus: Any, start: int, stop: int) -> float:
    total = 0.0
    for first in range(start, stop, _RUN):
        run = x[first : min(first + _RUN, stop)]
        partial = x.dtype.type(0)
        if minus is None:
            for i in range(len(run)):
                partial += run[i] * run[i]
        else:
            other = minus[first:]
            for i in range(len(run)):
                partial += (run[i] - other[i]) * (run[i] - other[i])
        total += partial
    return total


@Kernel
def sum_squares(x: np.ndarray, minus: Any, partials: np.ndarray) -> None:
    for part in prange(len(partials)):
        start, stop = share(len(x), part, len(partials))
        partials[part] = _squares(x, minus, start, stop)


@serial
def sum_rows(x: np.ndarray, out: np.ndarray) -> None:
    for column in range(x.shape[1]):
        out[column] = 0
    for row in range(x.shape[0]):
        for column in range(x.shape[1]):
            out[column] += x[row, column]


@Kernel
def normalize_each(stack: np.ndarray, out: np.ndarray) -> None:
    """Each row of `stack` is one matrix."""
    for matrix in prange(len(stack)):
        source, target = stack[matrix], out[matrix]
        scale = float32(1 / (np.sqrt(_squares(source, None, 0, len(source))) + 1e-7))
        for i in range(len(source)):
            target[i] = source[i] * scale


@Kernel
def polynomial_step(square: np.ndarray, gram: np.ndarray, a: float, b: float) -> None:
    count, side, _ = square.shape
    for matrix in prange(count):
        for row in range(side):
            for column in range(side):
                square[matrix, row, column] += float32(b) * gram[matrix, row, column]
            square[matrix, row, row] += float32(a)
