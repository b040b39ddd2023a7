"""Runs a primitive on a GPU and on the CPU, from equal arguments, and compares what it wrote."""

import ml_dtypes
import numpy as np

from mpitrain import ops

BF16 = np.dtype(ml_dtypes.bfloat16)
# The most that one rounding to bfloat16 changes a value by.
ROUNDING = 2**-8


def normal(*shape, dtype=np.float32, seed=None, scale=1.0):
    random = np.random.default_rng(shape if seed is None else seed)
    return (scale * random.standard_normal(shape)).astype(dtype)


def halves(*shape, **options):
    return normal(*shape, dtype=BF16, **options)


def unwritten(*shape, dtype=BF16):
    return np.full(shape, np.nan, dtype)


def to_gpu(gpu, values, offset=0):
    """`offset` values past an aligned address."""
    array = gpu.zeros(values.size + offset, values.dtype)[offset:].reshape(values.shape)
    gpu.upload(values, array)
    return array


def assert_close(actual, expected, tolerance, name=""):
    """Within `tolerance` of each value, plus as much of a typical one."""
    finite = np.asarray(expected)[np.isfinite(expected)].astype(np.float64)
    typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * typical, err_msg=name)


def compare(gpu, call, *arguments, tolerance=None, offset=0, **options):
    """`call` is a primitive's name, or a function of the `Ops` and the arguments."""

    def run(device, place):
        placed = {id(each): place(each) for each in arguments if isinstance(each, np.ndarray)}
        given = [placed.get(id(each), each) for each in arguments]
        if isinstance(call, str):
            getattr(device, call)(*given, **options)
        else:
            call(device, *given, **options)
        return {key: device.to_host(array) for key, array in placed.items()}

    actual = run(gpu, lambda array: to_gpu(gpu, array, offset))
    expected = run(ops.host(), lambda a: a.astype(np.float32 if a.dtype == BF16 else a.dtype))
    for position, each in enumerate(arguments):
        if id(each) in actual:
            allowed = tolerance or (ROUNDING if each.dtype == BF16 else 1e-5)
            assert_close(actual[id(each)], expected[id(each)], allowed, f"argument {position}")
