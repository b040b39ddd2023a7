"""Matrix products. Each thread works out its share of the result, with BLAS or our own kernel."""

from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import float32, prange, types, uint64
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from mpitrain.ops.base import require_shapes_to_fit
from mpitrain.ops.cpu import gemm, vectors
from mpitrain.ops.cpu.compile import Kernel, inlined, share
from mpitrain.ops.cpu.vectors import LANES, SQUARE

# Called by name rather than by address, so that kernels which use it can be cached.
_SGEMM = "mpitrain_sgemm"
llvmlite.binding.add_symbol(
    _SGEMM, get_cython_function_address("scipy.linalg.cython_blas", "sgemm")
)
_TRANSPOSED, _PLAIN = ord("T"), ord("N")
_require_shapes_to_fit = inlined(require_shapes_to_fit)


@intrinsic
def _sgemm(
    _: Any, transa: Any, transb: Any, m: Any, n: Any, k: Any, alpha: Any,
    a: Any, lda: Any, b: Any, ldb: Any, beta: Any, c: Any, ldc: Any,
) -> Any:  # fmt: skip
    """Fortran's SGEMM, given each matrix's address and all else by value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = cgutils.voidptr_t
        pointers = [
            builder.inttoptr(value, pointer)
            if kind == types.intp
            else builder.bitcast(cgutils.alloca_once_value(builder, value), pointer)
            for value, kind in zip(arguments, signature.args, strict=True)
        ]
        kind = ir.FunctionType(ir.VoidType(), [pointer] * len(pointers))
        builder.call(cgutils.get_or_insert_function(builder.module, kind, _SGEMM), pointers)

    flag, size, real, address = types.int8, types.int32, types.float32, types.intp
    matrix = (address, size)
    return types.void(flag, flag, size, size, size, real, *matrix, *matrix, real, *matrix), generate


@inlined
def product(
    a: np.ndarray,
    transpose_a: bool,
    b: np.ndarray,
    transpose_b: bool,
    out: np.ndarray,
    alpha: float,
    beta: float,
) -> None:
    """out = alpha a b + beta out, for slices of row-major matrices."""
    left, right, result = _matrix(a, transpose_a), _matrix(b, transpose_b), _matrix(out, False)
    (rows, columns), depth = out.shape, a.shape[0] if transpose_a else a.shape[1]
    if gemm.takes(rows, columns, depth, left, beta):
        gemm.multiply(rows, columns, depth, float32(alpha), left, right, beta == 1, result)
    else:  # BLAS is column-major, so it is asked for the transpose: outᵀ = bᵀ aᵀ
        _sgemm(
            _TRANSPOSED if transpose_b else _PLAIN, _TRANSPOSED if transpose_a else _PLAIN,
            columns, rows, depth, alpha, right.start, b.strides[0] // 4,
            left.start, a.strides[0] // 4, beta, result.start, result.down // 4,
        )  # fmt: skip


@inlined
def _matrix(array: np.ndarray, transpose: bool) -> gemm.Matrix:
    start, stride = int(np.intp(array.ctypes.data)), array.strides[0]
    return gemm.Matrix(start, 4, stride) if transpose else gemm.Matrix(start, stride, 4)


@inlined
def _require_fit(
    a: np.ndarray, transpose_a: bool, b: np.ndarray, transpose_b: bool, out: np.ndarray
) -> None:
    if not (_has_float32_rows(a) and _has_float32_rows(b) and _has_float32_rows(out)):
        raise ValueError("matmul takes contiguous float32 arrays: for x.T, give transpose_a or _b")
    _require_shapes_to_fit(a, transpose_a, b, transpose_b, out)


@inlined
def _has_float32_rows(stack: np.ndarray) -> bool:
    return stack.dtype == np.dtype(np.float32) and (stack.strides[2] == 4 or stack.shape[2] == 1)


@Kernel
def matmul(
    a: np.ndarray,
    transpose_a: bool,
    b: np.ndarray,
    transpose_b: bool,
    out: np.ndarray,
    alpha: float,
    beta: float,
    parts: int,
) -> None:
    """Products of stacks, each cut into `parts` along the longer side of its result."""
    count, rows, columns = out.shape
    _require_fit(a, transpose_a, b, transpose_b, out)
    for task in prange(count * parts):
        matrix, part = np.int64(task) // parts, np.int64(task) % parts
        top, bottom = share(rows, part, parts) if rows >= columns else (0, rows)
        left, right = (0, columns) if rows >= columns else share(columns, part, parts)
        if top < bottom and left < right:
            product(
                a[matrix, :, top:bottom] if transpose_a else a[matrix, top:bottom, :],
                transpose_a,
                b[matrix, left:right, :] if transpose_b else b[matrix, :, left:right],
                transpose_b,
                out[matrix, top:bottom, left:right],
                alpha,
                beta,
            )


def strip_for(side: int, parts: int) -> int | None:
    """The columns of a symmetric product to take at a time, if that saves much on every thread.

    Thinner strips follow the diagonal more closely, but `a` is read again for each.
    """
    strip = min(64, LANES * -(-side // 128)) if gemm.SUITS_PROCESSOR else 64
    return strip if side >= strip * max(3, 2 * parts) else None


@Kernel
def symmetric_matmul(
    a: np.ndarray,
    transpose_a: bool,
    b: np.ndarray,
    transpose_b: bool,
    out: np.ndarray,
    alpha: float,
    parts: int,
    strip: int,
) -> None:
    """Products of stacks, worked out in strips of columns down to the diagonal, and mirrored."""
    count, side, _ = out.shape
    _require_fit(a, transpose_a, b, transpose_b, out)
    for task in prange(count * parts):
        matrix, part = np.int64(task) // parts, np.int64(task) % parts
        for left in range(part * strip, side, parts * strip):
            right = min(left + strip, side)
            product(
                a[matrix, :, :right] if transpose_a else a[matrix, :right, :],
                transpose_a,
                b[matrix, left:right, :] if transpose_b else b[matrix, :, left:right],
                transpose_b,
                out[matrix, :right, left:right],
                alpha,
                0.0,
            )
            _mirror(out[matrix], left, right)


@inlined
def _mirror(square: np.ndarray, left: int, right: int) -> None:
    """Copy what some columns hold above the diagonal into the rows left of it."""
    whole = _matrix(square, False)
    for top in range(left, right, SQUARE):
        bottom = min(top + SQUARE, right)
        done = top if bottom == top + SQUARE else 0
        for first in range(0, done, SQUARE):
            above, below = first * whole.down + 4 * top, top * whole.down + 4 * first
            vectors.transpose(whole.start + above, whole.down, whole.start + below, whole.down)
        for row in range(top, bottom):
            for column in range(done, row):
                i, j = uint64(row), uint64(column)  # which spares the check for a negative index
                square[i, j] = square[j, i]
