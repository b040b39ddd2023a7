"""Stands in for the part of CuPy that mpitrain uses."""

from types import SimpleNamespace

import numpy as np
from emulated_gpu import memory, streams
from emulated_gpu.array import compute, empty, ndarray
from emulated_gpu.kernels import RawModule

from cupy import cuda

__all__ = ["RawModule", "cuda", "empty", "ndarray"]
__version__ = "0+emulated"

float32, float64, int32, uint8 = np.float32, np.float64, np.int32, np.uint8
random = SimpleNamespace(seed=lambda seed: None)


def __getattr__(name):
    """NumPy's universal functions hand a device array's work back to it."""
    if isinstance(function := getattr(np, name, None), np.ufunc):
        return function
    raise AttributeError(f"the emulated cupy has no {name}")


def get_default_memory_pool():
    return SimpleNamespace(used_bytes=memory.used_bytes)


def arange(stop, dtype):
    return asarray(np.arange(stop, dtype=dtype))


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


def ascontiguousarray(array):
    return array if array.flags.c_contiguous else array.copy()
