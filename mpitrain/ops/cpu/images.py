"""Batch norm and pooling. `ImageOps` says what each computes.

A pixel's channels are too few for a fast loop. So batch norm reads images as one flat array, in
strips of several pixels, beside a `table` of per-channel numbers repeated to a strip's length.
"""

import functools

import numpy as np
from numba import float32, prange

from mpitrain.ops.base import NORM_EPSILON, Array, Ops
from mpitrain.ops.cpu.compile import Kernel, inlined, serial, share
from mpitrain.ops.cpu.convolution import CpuConvolution
from mpitrain.ops.cpu.scalar import ZERO
from mpitrain.ops.images import RUNNING_SHARE, Convolution, ImageOps, Images

_STRIP = 512
# The mean of this many rows is near enough the true one that summing offsets from it loses nothing.
_GUESSED_FROM = 16
_ABSENT = np.zeros(0, np.float32)


@inlined
def _repeat(table: np.ndarray, row: int, channel: int, channels: int, value: float) -> None:
    for i in range(channel, table.shape[1], channels):
        table[row, i] = value


@inlined
def _collect(sums: np.ndarray, row: int, channel: int, channels: int) -> float:
    """A channel's total over [threads, 2, strip], which it leaves zero."""
    total = 0.0
    for part in range(len(sums)):
        for i in range(channel, sums.shape[2], channels):
            total += sums[part, row, i]
            sums[part, row, i] = ZERO
    return total


@serial
def guess_means(x: np.ndarray, table: np.ndarray) -> None:
    rows, channels = x.shape
    for channel in range(channels):
        total = 0.0
        for n in range(_GUESSED_FROM):
            total += x[n * 2_654_435_761 % rows, channel]  # scattered, so not all at one corner
        _repeat(table, 0, channel, channels, total / _GUESSED_FROM)


@Kernel
def sum_offsets(x: np.ndarray, table: np.ndarray, sums: np.ndarray) -> None:
    guess, length = table[0], table.shape[1]
    for part in prange(len(sums)):
        plain, squared = sums[part, 0], sums[part, 1]
        first, last = share(-(-len(x) // length), part, len(sums))
        for start in range(first * length, last * length, length):
            strip = x[start : start + length]
            for i in range(len(strip)):
                offset = strip[i] - guess[i]
                plain[i] += offset
                squared[i] += offset * offset


@serial
def finish_moments(
    sums: np.ndarray, table: np.ndarray, rows: int, moments: np.ndarray, running: np.ndarray
) -> None:
    channels = moments.shape[1]
    for c in range(channels):
        offset = _collect(sums, 0, c, channels) / rows
        mean, variance = table[0, c] + offset, _collect(sums, 1, c, channels) / rows - offset**2
        variance = 0.0 if variance < 0 else variance
        moments[0, c], moments[1, c] = mean, variance
        running[0, c] += RUNNING_SHARE * (mean - running[0, c])
        running[1, c] += RUNNING_SHARE * (variance * rows / max(1, rows - 1) - running[1, c])


@serial
def tabulate(moments: np.ndarray, gain: np.ndarray, bias: np.ndarray, table: np.ndarray) -> None:
    channels = len(gain)
    for c in range(channels):
        _repeat(table, 0, c, channels, moments[0, c])
        _repeat(table, 1, c, channels, gain[c] / np.sqrt(moments[1, c] + NORM_EPSILON))
        _repeat(table, 2, c, channels, bias[c])


@Kernel
def normalize(
    x: np.ndarray, table: np.ndarray, skip: np.ndarray, floor: float, out: np.ndarray
) -> None:
    mean, scale, bias, length = table[0], table[1], table[2], table.shape[1]
    least, adds = float32(floor), len(skip) > 0
    for n in prange(-(-len(x) // length)):
        start = np.int64(n) * length
        strip, added, result = x[start : start + length], skip[start:], out[start:]
        for i in range(len(strip)):
            value = (strip[i] - mean[i]) * scale[i] + bias[i]
            if adds:
                value += added[i]
            result[i] = least if value < least else value  # keeps a NaN


@Kernel
def sum_gradients(
    dout: np.ndarray, x: np.ndarray, rectified: np.ndarray, table: np.ndarray, sums: np.ndarray
) -> None:
    """Apply the ReLU's mask to `dout`, and sum it both alone and times x − mean."""
    mean, length = table[0], table.shape[1]
    for part in prange(len(sums)):
        plain, weighted = sums[part, 0], sums[part, 1]
        first, last = share(-(-len(x) // length), part, len(sums))
        for start in range(first * length, last * length, length):
            dstrip, strip, out = dout[start:], x[start : start + length], rectified[start:]
            if len(rectified):
                for i in range(len(strip)):
                    dstrip[i] *= float32(out[i] > ZERO)
            for i in range(len(strip)):
                plain[i] += dstrip[i]
                weighted[i] += dstrip[i] * (strip[i] - mean[i])


@serial
def finish_gradients(
    sums: np.ndarray,
    rows: int,
    moments: np.ndarray,
    dgain: np.ndarray,
    dbias: np.ndarray,
    table: np.ndarray,
) -> None:
    channels = len(dgain)
    for c in range(channels):
        reciprocal = 1 / np.sqrt(moments[1, c] + NORM_EPSILON)
        dbias[c] = _collect(sums, 0, c, channels)
        dgain[c] = _collect(sums, 1, c, channels) * reciprocal
        _repeat(table, 2, c, channels, dbias[c] / rows)
        _repeat(table, 3, c, channels, dgain[c] * reciprocal / rows)


@Kernel
def normalize_grad(dout: np.ndarray, x: np.ndarray, table: np.ndarray) -> None:
    mean, scale, shift, stretch, length = table[0], table[1], table[2], table[3], table.shape[1]
    for n in prange(-(-len(x) // length)):
        start = np.int64(n) * length
        dstrip, strip = dout[start:], x[start : start + length]
        for i in range(len(strip)):
            strip[i] = (dstrip[i] - shift[i] - (strip[i] - mean[i]) * stretch[i]) * scale[i]


@serial
def pool(x: np.ndarray, out: np.ndarray) -> None:
    images, pixels, channels = x.shape
    share_of_one = float32(1 / pixels)
    for image in range(images):
        for channel in range(channels):
            out[image, channel] = ZERO
        for pixel in range(pixels):
            for channel in range(channels):
                out[image, channel] += share_of_one * x[image, pixel, channel]


@serial
def pool_grad(dout: np.ndarray, dx: np.ndarray) -> None:
    images, pixels, channels = dx.shape
    share_of_one = float32(1 / pixels)
    for image in range(images):
        for pixel in range(pixels):
            for channel in range(channels):
                dx[image, pixel, channel] = share_of_one * dout[image, channel]


class CpuImageOps(ImageOps):
    def __init__(self, ops: Ops) -> None:
        self._scratch = functools.cache(lambda purpose, *shape: ops.zeros(shape))

    def convolution(self, source: Images, channels: int, side: int, stride: int) -> Convolution:
        return CpuConvolution(source, channels, side, stride, self._scratch)

    def measure(self, x: Array, moments: Array, running: Array) -> None:
        table, sums = self._table_and_sums(x)
        guess_means(x, table)
        sum_offsets(_flat(x), table, sums)
        finish_moments(sums, table, len(x), moments, running)

    def normalize(
        self,
        x: Array,
        moments: Array,
        gain: Array,
        bias: Array,
        skip: Array | None,
        relu: bool,
        out: Array,
    ) -> None:
        table, _ = self._table_and_sums(x)
        tabulate(moments, gain, bias, table)
        normalize(_flat(x), table, _flat(skip), 0.0 if relu else -np.inf, _flat(out))

    def normalize_grad(
        self,
        dout: Array,
        x: Array,
        moments: Array,
        gain: Array,
        rectified: Array | None,
        dgain: Array,
        dbias: Array,
    ) -> None:
        table, sums = self._table_and_sums(x)
        tabulate(moments, gain, gain, table)
        sum_gradients(_flat(dout), _flat(x), _flat(rectified), table, sums)
        finish_gradients(sums, len(x), moments, dgain, dbias, table)
        normalize_grad(_flat(dout), _flat(x), table)

    def pool(self, x: Array, out: Array) -> None:
        pool(x.reshape(len(out), -1, x.shape[1]), out)

    def pool_grad(self, dout: Array, dx: Array) -> None:
        pool_grad(dout, dx.reshape(len(dout), -1, dx.shape[1]))

    def _table_and_sums(self, x: Array) -> tuple[Array, Array]:
        length = x.shape[1] * -(-_STRIP // x.shape[1])
        return self._scratch("table", 4, length), self._scratch("strips", Kernel.threads, 2, length)


def _flat(array: np.ndarray | None) -> np.ndarray:
    return _ABSENT if array is None else array.reshape(-1)
