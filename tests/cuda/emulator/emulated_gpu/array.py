"""`cupy.ndarray`: as unwilling as the real one to mix with NumPy's."""

import functools
import math
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from emulated_gpu import streams
from emulated_gpu.memory import Block


class ndarray(NDArrayOperatorsMixin):
    __module__ = "cupy"

    def __init__(self, values, block):
        self.values, self.block, self.device = values, block, block.device
        self.shape, self.dtype, self.size, self.ndim = (
            values.shape,
            values.dtype,
            values.size,
            values.ndim,
        )
        self.itemsize, self.nbytes, self.strides = values.itemsize, values.nbytes, values.strides
        self.flags = SimpleNamespace(c_contiguous=values.flags.c_contiguous)
        self.data = SimpleNamespace(ptr=values.ctypes.data)

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return (self[n] for n in range(len(self)))

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, out=(None,), **options):
        assert method == "__call__"
        return compute(ufunc, *inputs, out=out[0], **options)

    def __getitem__(self, key):
        keys = key if isinstance(key, tuple) else (key,)
        if any(isinstance(each, ndarray) for each in keys):
            return compute(lambda values, *keys: values[keys], self, *keys)
        ending = () if any(each is ... for each in keys) else (...,)
        return ndarray(self.values[(*keys, *ending)], self.block)

    def __setitem__(self, key, value):
        compute(lambda values: values, value, out=self[key])

    def fill(self, value):
        self[...] = value

    def reshape(self, *shape):
        source = self if self.flags.c_contiguous else self.copy()
        return ndarray(source.values.reshape(*shape), source.block)

    def ravel(self):
        return self.reshape(-1)

    def view(self, dtype):
        return ndarray(self.values.view(dtype), self.block)

    def transpose(self, *axes):
        return ndarray(self.values.transpose(*axes), self.block)

    T = property(transpose)

    def get(self):
        streams.get_current_stream().synchronize()
        return self.values.copy()

    def item(self):
        return self.get().item()

    def __float__(self):
        return float(self.item())

    def __int__(self):
        return int(self.item())

    def __bool__(self):
        return bool(self.item())


def _method(name):
    def method(self, *arguments, **options):
        return compute(lambda values: getattr(values, name)(*arguments, **options), self)

    return method


for _name in ("all", "any", "argmax", "astype", "copy", "max", "mean", "min", "sum"):
    setattr(ndarray, _name, _method(_name))


def empty(shape, dtype=float):
    shape = tuple(np.atleast_1d(shape).astype(int).tolist())
    block = Block(math.prod(shape) * np.dtype(dtype).itemsize)
    return ndarray(np.frombuffer(block.bytes, dtype).reshape(shape), block)


def compute(function, *operands, out=None, **options):
    """Queue a NumPy function of some device arrays."""
    if any(isinstance(each, np.ndarray) and each.ndim for each in operands):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    inputs = [each.values if isinstance(each, ndarray) else each for each in operands]
    evaluate = np.errstate(all="ignore")(functools.partial(function, *inputs, **options))
    if out is None:
        sample = np.asarray(evaluate())  # of stale values, but of the right shape
        out = empty(sample.shape, sample.dtype)
    streams.get_current_stream().submit(lambda: np.copyto(out.values, evaluate(), "unsafe"))
    return out
