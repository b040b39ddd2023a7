"""The CPU's float32 products, and Muon's symmetric ones, of which it works out only half."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mpitrain import ops
from mpitrain.inner.muon import STEPS, A, B, C, Orthogonalizer
from mpitrain.ops.cpu import blas, gemm
from mpitrain.ops.cpu.compile import inlined, serial
from mpitrain.ops.cpu.vectors import LANES


def framed(rows, columns, seed, turn=False):
    """Whole numbers, whose sums are exact, among NaNs that show any stray read or write."""
    frame = np.full((2 + columns, 3 + rows) if turn else (2 + rows, 3 + columns), np.nan, "f")
    matrix = frame[1:-1, 1:-2].T if turn else frame[1:-1, 1:-2]
    matrix[...] = np.random.default_rng(seed).integers(-9, 10, matrix.shape)
    return matrix


@given(
    sizes=st.tuples(st.integers(1, 40), st.integers(LANES, 300), st.integers(1, 900)),
    turned=st.tuples(st.booleans(), st.booleans()),
    add=st.booleans(),
)
@example(sizes=(7, 1025, 384), turned=(False, True), add=True)  # its last block has one column
@example(sizes=(1403, 201, 771), turned=(True, False), add=True)  # copied in several bands
def test_our_kernel_multiplies_every_layout_exactly(sizes, turned, add):
    m, n, k = sizes
    a, b, out = framed(m, k, 0, turned[0]), framed(k, n, 1, turned[1]), framed(m, n, 2)
    expected = a.astype(float) @ b / 2 + add * out
    if not add:
        out.fill(np.nan)
    left, right, result = (gemm.Matrix(each.ctypes.data, *each.strides) for each in (a, b, out))
    gemm.multiply(m, n, k, np.float32(0.5), left, right, add, result)
    np.testing.assert_array_equal(out, expected)
    assert np.isfinite(out.base).sum() == out.size


@pytest.mark.parametrize("sizes", [(1, 1, 1), (9, 15, 7), (9, 47, 7), (130, 140, 9)])
def test_each_product_goes_to_code_that_can_do_it(sizes):
    m, n, k = sizes
    for turn_a, turn_b, beta in np.ndindex(2, 2, 3):
        a, b, out = (framed(*shape, 0).copy() for shape in ((m, k), (k, n), (m, n)))
        expected = 3 * a.astype(float) @ b + beta * out
        a, b = a.T.copy() if turn_a else a, b.T.copy() if turn_b else b
        turned = {"transpose_a": bool(turn_a), "transpose_b": bool(turn_b)}
        ops.host().matmul(a, b, out, **turned, alpha=3.0, beta=float(beta))
        np.testing.assert_array_equal(out, expected)


def test_a_copied_product_needs_little_stack_and_leaves_no_memory_behind():
    def multiply_often():
        a, out = np.ones((2, 1024, 384), np.float32)
        for _ in range(100):
            ops.host().matmul(a.reshape(384, -1), out[:384, :64].copy(), result, transpose_a=True)

    result = np.zeros((1024, 64), np.float32)
    multiply_often()
    before, usual = _resident_bytes(), threading.stack_size(512 << 10)
    try:
        (thread := threading.Thread(target=multiply_often)).start()
    finally:
        threading.stack_size(usual)
    thread.join()
    assert (result == 384).all() and _resident_bytes() < before + 50e6  # 100 copies are 160 MB


def _resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_a_kernel_with_several_products_takes_the_stack_of_one():
    @serial
    def twice(a, out):
        blas.product(a, False, a, False, out, 1.0, 0.0)
        blas.product(a, True, a, False, out, 1.0, 1.0)

    a, out = np.ones((2, LANES, LANES), np.float32)
    twice(a, out)
    assert (out == 2 * LANES).all()
    code = twice.inspect_llvm(twice.signatures[0])
    assert code.count(f"alloca [{gemm._BLOCK_BYTES} x i8]") <= 1


@pytest.mark.parametrize(("parts", "strip"), [(1, 16), (3, 16), (3, 64)])
@pytest.mark.parametrize("side", [1, 64, 203])
def test_every_value_is_written(side, parts, strip):
    x = np.random.default_rng(side).standard_normal((2, side, 37), np.float32)
    for turn_a, turn_b in np.ndindex(2, 2):
        a, b = x.mT.copy() if turn_a else x, x if turn_b else x.mT.copy()
        out = np.full((2, side, side), np.nan, np.float32)
        blas.symmetric_matmul(a, bool(turn_a), b, bool(turn_b), out, 0.5, parts, strip)
        np.testing.assert_allclose(out, 0.5 * x @ x.mT, atol=1e-4)
        assert (out == out.mT).all()


@pytest.mark.parametrize("shape", [(200, 520), (520, 200), (200, 200), (352, 64)])
def test_muon_stays_accurate_on_gradients_of_low_rank(shape):
    random, ranks = np.random.default_rng(0), np.arange(min(shape)) + 1
    left, right = (np.linalg.qr(random.standard_normal((n, len(ranks))))[0] for n in shape)
    spectra = np.array([ranks**0, 1 / ranks, 1 / ranks**2, ranks == 1, (ranks <= 8) + 1e-4])
    stack = (left * spectra[:, None] @ right.T).astype(np.float32)
    assert blas.strip_for(200, parts=1)
    Orthogonalizer(ops.host(), [stack.shape])(stack)

    values = spectra / np.linalg.norm(spectra, axis=1, keepdims=True)
    for _ in range(STEPS):
        values = A * values + B * values**3 + C * values**5
    errors = np.linalg.norm(stack - left * values[:, None] @ right.T, axis=(1, 2))
    assert (errors < 2e-3 * np.linalg.norm(values, axis=1)).all(), errors


@pytest.mark.parametrize("product", ["matmul", "symmetric_matmul"])
def test_a_product_refuses_what_it_would_misread(product):
    square, out = np.ones((2, 1, 200, 200), np.float32)
    misfits = [
        (square.mT, "contiguous"),
        (square.astype("i4"), "float32"),
        (square[..., 1:].copy(), "shapes"),
    ]
    for a, problem in [*misfits, (np.ones((2, 200, 200), np.float32), "shapes")]:
        with pytest.raises(ValueError, match=problem):
            getattr(ops.host(), product)(a, square, out)


@pytest.mark.parametrize(("rows", "inputs", "biases"), [(1, 8, 32), (1, 16, 8), (5, 16, 8)])
def test_a_linear_layer_refuses_weights_that_do_not_fit(rows, inputs, biases):
    shapes = [(rows, 16), (32, inputs), biases, (rows, 32)]
    with pytest.raises(ValueError, match="fit"):
        ops.host().linear(*(np.ones(shape, np.float32) for shape in shapes))


def test_a_kernel_is_not_inlined_because_its_first_caller_is():
    """A cached kernel hides this, so here are two that are never cached."""
    kernel = serial(lambda x: x + 1)
    helper = inlined(lambda x: kernel(x))
    assert serial(lambda x: helper(x))(1) == 2
    assert "alwaysinline" not in kernel.inspect_llvm(kernel.signatures[0])
