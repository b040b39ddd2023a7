"""Translated `@elementwise` functions against the same functions run by Python itself."""

import math

import numpy as np
import pytest

from mpitrain.ops.elementwise import add_scaled, difference, elementwise, prange
from tests.cuda import discovery
from tests.cuda.arrays import assert_close, normal, to_gpu


def assert_equals_python(gpu, function, *arguments, offset=0, tolerance=1e-5):
    arrays = {id(each): each for each in arguments if isinstance(each, np.ndarray)}
    placed = {key: to_gpu(gpu, array, offset) for key, array in arrays.items()}
    gpu.run_elementwise(function, [placed.get(id(each), each) for each in arguments])
    with np.errstate(all="ignore"):
        function(*arguments)
    for key, expected in arrays.items():
        assert_close(gpu.to_host(placed[key]), expected, tolerance)


@pytest.mark.parametrize("name", discovery.marked_functions())
def test_every_function_of_the_package(gpu, name):
    function, are_arrays = discovery.load(name)
    arguments = [
        abs(normal(1027, seed=n)) + 0.1 if is_array else 0.3 + n / 20
        for n, is_array in enumerate(are_arrays)
    ]
    if name.endswith("_clipping_scale"):  # whose loop has one turn
        arguments[1] = arguments[1][:1]
    assert_equals_python(gpu, function, *arguments)


@elementwise
def awkward(out, int, few, k, first):
    """Names that mean something to C++ or to the kernel, and every construct."""
    real = few[1] * few.size
    for float in prange(out.size):
        N = -int[float] if int[float] < 0 or not k > first else math.sqrt(abs(int[float]))
        N *= min(max(out[float], -k), k) / 3
        out[float] = N + real + float + (few[float] if few.size > float and k != 0 else few[0])


@pytest.mark.parametrize("types", [("f4", "f8"), ("f8", "f8")])
@pytest.mark.parametrize("size", [0, 1, 515])
def test_constructs_types_and_sizes(gpu, types, size):
    out, other = normal(size, dtype=types[0]), normal(size, dtype=types[1], seed=1)
    out[5:6] = np.nan
    arguments = out, other, normal(2, dtype=types[1]), 1 / 3, -2
    tolerance = 10 * np.finfo(out.dtype).eps
    assert_equals_python(gpu, awkward.__wrapped__, *arguments, tolerance=tolerance)


@elementwise
def twice(x, y):
    for i in prange(x.size):
        x[i] += y[i]
        x[i] += y[i]


def test_arguments_may_be_one_array(gpu):
    x = normal(70)
    assert_equals_python(gpu, twice.__wrapped__, x, x)
    assert_equals_python(gpu, difference.__wrapped__, x, normal(70, seed=1), x, 2)


@elementwise
def double(x, also):
    for i in prange(x.size):
        x[i] += x[i]
        if also is not None:
            also[i] = x[i]


def test_an_array_may_be_left_out(gpu):
    for also in (None, normal(70, seed=1)):
        assert_equals_python(gpu, double.__wrapped__, normal(70), also)


def test_arrays_at_odd_addresses(gpu):
    assert_equals_python(gpu, add_scaled.__wrapped__, normal(70), normal(70, seed=1), 2, offset=1)


def test_what_cannot_be_translated_is_named(gpu):
    @elementwise
    def shifted(x):
        for i in prange(x.size):
            x[i] = x[i - 1]

    with pytest.raises(TypeError, match=r"shifted: no CUDA for `x\[i - 1\]`"):
        shifted(gpu.zeros(4))
