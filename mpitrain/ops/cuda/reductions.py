"""Sums and norms. Their order is fixed, so a run repeats bit for bit."""

import numpy as np

from mpitrain.ops.base import Array
from mpitrain.ops.cuda.device import THREADS, Device
from mpitrain.ops.cuda.source import WIDEST_BYTES, pack, runs

# Enough blocks to fill any GPU. Were it taken from the GPU, unlike ones would round differently.
MOST_BLOCKS = 1024


def total(device: Device, x: Array, out: Array, scale: float) -> None:
    kernel = device.kernel("sums.total", T=x.dtype, PACK=WIDEST_BYTES // x.itemsize, OUT=out.dtype)
    kernel(1, 1024, x, out, float(scale), x.size)


def sum_squares(device: Device, x: Array, out: Array, minus: Array | None) -> None:
    count = pack(x.size, x, minus, most=WIDEST_BYTES // x.itemsize)
    constants = {"T": x.dtype, "PACK": count, "OUT": out.dtype}
    parts = _parts(x.size // count, 1)
    partials = device.scratch("squares", MOST_BLOCKS, dtype=np.float64)
    device.kernel("sums.square_parts", **constants)(parts, THREADS, x, minus, partials, x.size)
    device.kernel("sums.join_parts", **constants)(1, THREADS, partials, out, parts)


def normalize_each(device: Device, stack: Array, out: Array) -> None:
    size = stack.size // len(stack)
    count = pack(size, stack, out, most=WIDEST_BYTES // stack.itemsize)
    constants = {"T": stack.dtype, "PACK": count, "OUT": out.dtype}
    grid = (_parts(size // count, len(stack)), len(stack))
    partials = device.scratch("squares", max(MOST_BLOCKS, len(stack)), dtype=np.float64)
    device.kernel("sums.square_parts", **constants)(grid, THREADS, stack, None, partials, size)
    device.kernel("sums.normalize", **constants)(grid, THREADS, stack, partials, out, size)


def _parts(packs: int, vectors: int) -> int:
    """Blocks for each vector, such that a thread has at least four packs."""
    return max(1, min(MOST_BLOCKS // vectors, runs(packs, 4 * THREADS)))
