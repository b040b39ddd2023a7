"""Stands in for the part of CuPy that mpitrain uses."""

import functools

import numpy as np
from emulated_gpu import streams
from emulated_gpu.array import compute, empty, ndarray
from emulated_gpu.kernels import RawModule

from cupy import cuda

__all__ = ["RawModule", "cuda", "empty", "ndarray"]
__version__ = "0+emulated"

float32, float64, int32, uint8 = np.float32, np.float64, np.int32, np.uint8
isfinite, sqrt, exp = (functools.partial(compute, each) for each in (np.isfinite, np.sqrt, np.exp))


def zeros(shape, dtype=float):
    array = empty(shape, dtype)
    array.fill(0)
    return array


def asarray(values, dtype=None):
    if isinstance(values, ndarray):
        return values if dtype in (None, values.dtype) else values.astype(dtype)
    streams.get_current_stream().refuse_in_capture()
    copy = np.array(values, dtype)
    return compute(lambda: copy)


def asnumpy(array):
    return array.get()


def split(array, parts):
    return [ndarray(piece, array.block) for piece in np.split(array.values, parts)]
