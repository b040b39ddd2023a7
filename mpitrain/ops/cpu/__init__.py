"""The CPU's primitives: BLAS products and compiled loops, in float32."""

import functools
import math
from collections.abc import Sequence
from types import FunctionType, NoneType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mpitrain.ops.base import (
    NORM_EPSILON,
    Activation,
    Array,
    Attention,
    HeadNorm,
    Heads,
    Ops,
    require_bias_to_fit,
    require_shapes_to_fit,
)
from mpitrain.ops.cpu import blas, coding, layers, reductions, rotary
from mpitrain.ops.cpu.attention import CpuAttention
from mpitrain.ops.cpu.compile import Kernel
from mpitrain.ops.images import ImageOps

_CACHE_LINE = 64
_kernel = functools.cache(Kernel)


@functools.cache
def _partials(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """Scratch with a row for each thread."""
    return np.zeros(shape, dtype)


class CpuOps(Ops):
    name = "cpu"
    description = "the CPU"
    xp = np
    dtype = np.dtype(np.float32)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        # NumPy aligns to 16 bytes, which would make every wide vector straddle two cache lines.
        length = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
        raw = np.zeros(length + _CACHE_LINE, np.uint8)
        start = -raw.ctypes.data % _CACHE_LINE
        return raw[start : start + length].view(dtype).reshape(shape)

    def cast(self, source: Array, out: Array) -> None:
        if out is not source:
            out[...] = source

    def upload(self, host: np.ndarray, out: Array) -> None:
        out[...] = host

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def run_elementwise(self, function: FunctionType, arguments: Sequence[Any]) -> None:
        real = arguments[0].dtype.type
        kept = np.ndarray, NoneType
        _kernel(function)(*[a if isinstance(a, kept) else real(a) for a in arguments])

    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        if out.ndim == 2:
            a, b, out = a[None], b[None], out[None]
        parts = Kernel.threads // math.gcd(Kernel.threads, len(out))
        blas.matmul(a, transpose_a, b, transpose_b, out, alpha, beta, parts)

    def symmetric_matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        transpose_a: bool = False,
        transpose_b: bool = False,
        alpha: float = 1.0,
    ) -> None:
        parts = Kernel.threads // math.gcd(Kernel.threads, len(out))
        if strip := blas.strip_for(out.shape[1], parts):
            blas.symmetric_matmul(a, transpose_a, b, transpose_b, out, alpha, parts, strip)
        else:
            blas.matmul(a, transpose_a, b, transpose_b, out, alpha, 0.0, parts)

    def linear(self, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
        require_bias_to_fit(bias, out)
        if len(x) == 1:
            require_shapes_to_fit(x, False, weight, True, out)
            layers.linear_row(x[0], weight, out[0])
        else:
            self.matmul(x, weight, out, transpose_b=True)
        if bias is not None:
            layers.add_bias(out, bias)

    def sum_rows(self, x: Array, out: Array) -> None:
        reductions.sum_rows(x, out)

    def total(self, x: Array, out: Array, scale: float = 1.0) -> None:
        out[0] = scale * x.sum()

    def sum_squares(self, x: Array, out: Array, minus: Array | None = None) -> None:
        partials = _partials(Kernel.threads, dtype=np.float64)
        reductions.sum_squares(x, minus, partials)
        total = sum(partials.tolist())  # NumPy's sum and errstate cost more than a small fragment
        out[0] = math.inf if total > 3.4e38 and out.itemsize == 4 else total

    def normalize_each(self, stack: Array, out: Array) -> None:
        reductions.normalize_each(stack.reshape(len(stack), -1), out.reshape(len(stack), -1))

    def polynomial_step(self, square: Array, gram: Array, a: float, b: float) -> None:
        reductions.polynomial_step(square, gram, a, b)

    def embed(self, tokens: Array, table: Array, positions: Array | None, out: Array) -> None:
        layers.embed(tokens, table, positions, out)

    def embed_grad(self, tokens: Array, dx: Array, dtable: Array, dpositions: Array | None) -> None:
        layers.embed_grad(tokens, dx, dtable)
        if dpositions is not None:
            self.sum_rows(dx.reshape(-1, dpositions.size), dpositions.reshape(-1))

    def add_norm(
        self,
        x: Array,
        branch: Array | None,
        gain: Array,
        bias: Array | None,
        total: Array,
        out: Array,
        stats: Array,
        epsilon: float = NORM_EPSILON,
        centre: bool = True,
    ) -> None:
        layers.add_norm(x, branch, gain, bias, total, out, stats, epsilon, centre)

    def repeat_norm(
        self, total: Array, gain: Array, bias: Array | None, out: Array, stats: Array
    ) -> None:
        layers.repeat_norm(total, gain, bias, out, stats)

    def norm_grad(
        self,
        dout: Array,
        total: Array,
        gain: Array,
        stats: Array,
        dtotal: Array,
        dgain: Array,
        dbias: Array | None,
        accumulate: bool,
        centre: bool = True,
        dbranch_bias: Array | None = None,
    ) -> None:
        if not accumulate:
            dtotal.fill(0)
        dgains = _partials(Kernel.threads, len(gain))
        layers.norm_grad(dout, total, gain, stats, dtotal, dgains, centre)
        self.sum_rows(dgains, dgain)
        if dbias is not None:
            self.sum_rows(dout, dbias)
        if dbranch_bias is not None:
            self.sum_rows(dtotal, dbranch_bias)

    def activate(self, kind: Activation, x: Array, out: Array) -> None:
        layers.ACTIVATIONS[kind][0](x.reshape(-1), out.reshape(-1))

    def activate_grad(
        self, kind: Activation, x: Array, dout: Array, dbias: Array | None = None
    ) -> None:
        layers.ACTIVATIONS[kind][1](x.reshape(-1), dout.reshape(-1))
        if dbias is not None:
            self.sum_rows(dout, dbias)

    def swiglu(self, x: Array, out: Array) -> None:
        layers.swiglu(x, out)

    def swiglu_grad(self, x: Array, dout: Array) -> None:
        layers.swiglu_grad(x, dout)

    def rotate(self, qkv: Array, turns: Array, heads: Heads, norm: HeadNorm | None) -> None:
        rotary.forward(qkv, turns, heads, norm)

    def rotate_grad(
        self, qkv: Array, turns: Array, heads: Heads, norm: HeadNorm | None, dqkv: Array
    ) -> None:
        rotary.backward(qkv, turns, heads, norm, dqkv)

    def attention(self, batch: int, context: int, heads: Heads) -> Attention:
        return CpuAttention(batch, context, heads)

    def images(self) -> ImageOps:
        from mpitrain.ops.cpu.images import CpuImageOps

        return CpuImageOps(self)

    def cross_entropy(
        self, logits: Array, targets: Array, classes: int, scale: float, losses: Array
    ) -> None:
        layers.cross_entropy(logits, targets, classes, scale, losses)

    def encode(self, bits: int, values: Array, codes: Array, residual: Array) -> None:
        if bits == 16:
            halves = codes.reshape(-1).view(np.uint16)
            coding.encode_bfloat16(values.reshape(-1), halves, residual.reshape(-1))
        else:
            coding.block_coders(bits)[0](values, codes, residual)

    def decode(self, bits: int, codes: Array, values: Array) -> None:
        if bits == 16:
            coding.decode_bfloat16(codes.reshape(-1).view(np.uint16), values.reshape(-1))
        else:
            coding.block_coders(bits)[1](codes, values)
