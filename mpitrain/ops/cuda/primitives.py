"""A GPU's maths: which library or kernel does each primitive, and on how many threads."""

from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from mpitrain.ops.base import IGNORED, NORM_EPSILON, Activation, Array, Attention, HeadNorm, Heads
from mpitrain.ops.cuda import reductions
from mpitrain.ops.cuda.columns import COLUMN_BLOCK, column_grid
from mpitrain.ops.cuda.runtime import Runtime
from mpitrain.ops.cuda.source import lanes, pack, runs
from mpitrain.ops.images import ImageOps

if TYPE_CHECKING:
    from mpitrain.ops.cuda.blas import Blas

WARP = 32
# The most threads in a norm's block.
_NORM_THREADS = 512
_THREADS_FOR_A_WIRE_BLOCK = 16


class CudaOps(Runtime):
    """cuBLAS and cuDNN are imported on first use, so that `Rounds` can do without them."""

    is_gpu = True

    def __init__(self, device_id: int) -> None:
        super().__init__(device_id)
        self._blas_of_stream: dict[int, Blas] = {}
        self._stream: Any = None

    def take_over(self, deterministic: bool) -> None:
        """Get ready to train here, and fail now if a library is missing."""
        from mpitrain.ops.cuda import dnn

        self.device.deterministic = deterministic
        if self._stream is None:
            self._stream = cupy.cuda.Stream(non_blocking=True)
        if self.device.stream != self._stream:
            self.synchronize()
            # Unlike `use`, this survives the end of someone's `with other_stream:`.
            self._stream.__enter__()
        dnn.library()
        self._blas()
        self.cast(self.zeros(8), self.activations(8))

    def _blas(self) -> "Blas":
        from mpitrain.ops.cuda.blas import Blas

        stream = self.device.stream.ptr
        if stream not in self._blas_of_stream:
            self._blas_of_stream[stream] = Blas(self.device)
        return self._blas_of_stream[stream]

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
        from mpitrain.ops.cuda.blas import Product

        self._blas().multiply(Product(a, b, out, transpose_a, transpose_b, alpha, beta))

    def linear(self, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
        from mpitrain.ops.cuda.blas import Epilogue, Product

        product = Product(x, weight, out, transpose_b=True)
        if bias is None:
            return self._blas().multiply(product)
        biased = product._replace(epilogue=Epilogue("BIAS", bias := self._narrow(bias)))
        if tuned := self._blas().tune(biased):
            tuned.run(biased)
        else:
            self._blas().multiply(product)
            count = pack(bias.size, out, bias)
            kernel = self.device.kernel("matrices.add_bias", COLUMNS=bias.size, PACK=count)
            kernel.over(out.size // count, out, bias, out.size)

    def _narrow(self, bias: Array) -> Array:
        if bias.dtype == self.dtype:
            return bias
        self.cast(bias, narrow := self.device.scratch("bias", bias.size, dtype=self.dtype))
        return narrow

    def sum_rows(self, x: Array, out: Array) -> None:
        self.column_sums.sum_rows(x, out)

    def late_column_sums(self) -> AbstractContextManager[None]:
        return self.column_sums.joining(late=True)

    def total(self, x: Array, out: Array, scale: float = 1.0) -> None:
        reductions.total(self.device, x, out, scale)

    def sum_squares(self, x: Array, out: Array, minus: Array | None = None) -> None:
        reductions.sum_squares(self.device, x, out, minus)

    def normalize_each(self, stack: Array, out: Array) -> None:
        reductions.normalize_each(self.device, stack, out)

    def polynomial_step(self, square: Array, gram: Array, a: float, b: float) -> None:
        side = square.shape[-1]
        count = pack(side, square, gram)
        kernel = self.device.kernel("matrices.polynomial_step", COLUMNS=side, PACK=count)
        kernel.over(square.size // count, square, gram, float(a), float(b), square.size)

    def embed(self, tokens: Array, table: Array, positions: Array | None, out: Array) -> None:
        rows, width = out.shape
        count, context = (
            pack(width, table, positions, out),
            1 if positions is None else len(positions),
        )
        kernel = self.device.kernel("embedding.embed", WIDTH=width, PACK=count)
        kernel.over(out.size // count, tokens, table, positions, out, rows, context)

    def embed_grad(self, tokens: Array, dx: Array, dtable: Array, dpositions: Array | None) -> None:
        rows, width = dx.shape
        kernel, count = self.device.kernel, pack(width, dx)
        shape = {"WIDTH": width, "PACK": count}
        if self.device.deterministic:
            owners = self.device.scratch("owners", len(dtable), dtype=np.int32)
            kernel("embedding.choose_owners", **shape).over(rows, tokens, owners, rows)
            grid, block = (rows, runs(width // count, WARP)), COLUMN_BLOCK
            kernel("embedding.add_in_order", **shape)(grid, block, tokens, owners, dx, dtable, rows)
        else:
            kernel("embedding.add_in_any_order", **shape).over(dx.size, tokens, dx, dtable, rows)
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
        shape = _norm_shape(x, branch, gain, bias, total, out)
        teams = runs(128, shape["TEAM"])
        self.device.kernel("norm.add_norm", **shape, CENTRE=int(centre), SUMS=1)(
            runs(len(x), teams), (shape["TEAM"], teams),
            x, branch, gain, bias, total, out, stats, len(x), float(epsilon),
        )  # fmt: skip

    def repeat_norm(
        self, total: Array, gain: Array, bias: Array | None, out: Array, stats: Array
    ) -> None:
        shape = _norm_shape(total, gain, bias, out)
        kernel = self.device.kernel("norm.repeat_norm", **shape, CENTRE=1, SUMS=1)
        kernel.over(out.size // shape["PACK"], total, gain, bias, out, stats, len(out))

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
        shape = _norm_shape(dout, total, gain, dtotal)
        teams = _NORM_THREADS // shape["TEAM"]
        blocks = min(runs(len(dout), teams), 2 * self.device.processors)
        sums = [dgain] if dbias is None and dbranch_bias is None else [dgain, dbias, dbranch_bias]
        with self.column_sums.joined(blocks, *sums) as partials:
            self.device.kernel("norm.norm_grad", **shape, CENTRE=int(centre), SUMS=len(sums))(
                blocks, (shape["TEAM"], teams),
                dout, total, gain, stats, dtotal, partials, len(dout), int(accumulate),
            )  # fmt: skip

    def activate(self, kind: Activation, x: Array, out: Array) -> None:
        self._activation("activate", kind, x, out)

    def activate_grad(
        self, kind: Activation, x: Array, dout: Array, dbias: Array | None = None
    ) -> None:
        if dbias is None:
            self._activation("activate_grad", kind, x, dout)
            return
        count = pack(dbias.size, x, dout)
        grid = column_grid(len(x), dbias.size // count)
        kernel = self.device.kernel(
            "activation.activate_grad_and_sum", KIND=kind.title(), PACK=count
        )
        with self.column_sums.joined(grid[1], dbias) as partials:
            kernel(grid, COLUMN_BLOCK, x, dout, partials, *x.shape)

    def linear_activate(
        self,
        kind: Activation,
        x: Array,
        weight: Array,
        bias: Array | None,
        before: Array,
        out: Array,
    ) -> None:
        from mpitrain.ops.cuda.blas import Epilogue, Product

        apart = partial(super().linear_activate, kind, x, weight, bias, before, out)
        if kind != "gelu" or bias is None:
            return apart()
        gelu = Epilogue("GELU_AUX_BIAS", self._narrow(bias), before)
        fused = Product(x, weight, out, transpose_b=True, epilogue=gelu)
        if not (tuned := self._blas().tune_if_quicker(fused, apart)):
            return apart()
        tuned.run(fused)

    def matmul_activate_grad(
        self,
        kind: Activation,
        dout: Array,
        weight: Array,
        before: Array,
        dbefore: Array,
        dbias: Array | None,
    ) -> None:
        from mpitrain.ops.cuda.blas import Epilogue, Product

        apart = partial(super().matmul_activate_grad, kind, dout, weight, before, dbefore, dbias)
        if kind != "gelu" or dbias is None:
            return apart()
        # cuBLASLt gives the sums the type of the product.
        sums = self.device.scratch("bias", dbias.size, dtype=self.dtype)
        fused = Product(dout, weight, dbefore, epilogue=Epilogue("DGELU_BGRAD", sums, before))
        with self.column_sums.joining(late=False):  # so that a timed run leaves nothing waiting
            tuned = self._blas().tune_if_quicker(fused, apart)
        if not tuned:
            return apart()
        tuned.run(fused)
        self.cast(sums, dbias)

    def _activation(self, name: str, kind: Activation, x: Array, other: Array) -> None:
        count = pack(x.size, x, other)
        kernel = self.device.kernel(f"activation.{name}", KIND=kind.title(), PACK=count)
        kernel.over(x.size // count, x, other, x.size)

    def swiglu(self, x: Array, out: Array) -> None:
        self._gated("swiglu", x, out)

    def swiglu_grad(self, x: Array, dout: Array) -> None:
        self._gated("swiglu_grad", x, dout)

    def _gated(self, name: str, x: Array, other: Array) -> None:
        count = pack(other.shape[1], x, other)
        kernel = self.device.kernel(f"swiglu.{name}", COLUMNS=other.shape[1], PACK=count)
        kernel.over(other.size // count, x, other, other.size)

    def rotate(self, qkv: Array, turns: Array, heads: Heads, norm: HeadNorm | None) -> None:
        self._rotary("rotate", qkv, turns, heads, norm)

    def rotate_grad(
        self, qkv: Array, turns: Array, heads: Heads, norm: HeadNorm | None, dqkv: Array
    ) -> None:
        self._rotary("rotate_grad", qkv, turns, heads, norm, dqkv)

    def _rotary(
        self, name: str, qkv: Array, turns: Array, heads: Heads, norm: HeadNorm | None, *dqkv: Array
    ) -> None:
        epsilon, scales, gains, normed = norm or HeadNorm(0.0, None)
        half = heads.size // 2
        count = pack(half, qkv, turns, gains, normed, *dqkv)
        team = lanes(half // count)
        kernel = self.device.kernel(
            f"rotary.{name}", QUERIES=heads.queries, KEYS=heads.keys, HALF=half, PACK=count,
            LANES=team, NORM=int(scales is not None), GAINS=int(gains is not None), EPSILON=epsilon,
        )  # fmt: skip
        threads = len(qkv) * (heads.queries + heads.keys) * team
        kernel.over(threads, qkv, turns, scales, gains, normed, *dqkv, len(qkv), len(turns))

    def attention(self, batch: int, context: int, heads: Heads) -> Attention:
        from mpitrain.ops.cuda.attention import FlashAttention

        return FlashAttention(self.device, batch, context, heads)

    def images(self) -> ImageOps:
        from mpitrain.ops.cuda.images import CudaImageOps

        return CudaImageOps(self)

    def cross_entropy(
        self, logits: Array, targets: Array, classes: int, scale: float, losses: Array
    ) -> None:
        rows, columns = logits.shape
        count = pack(columns, logits)
        team = min(1024, WARP * runs(columns // count, 4 * WARP))
        self.device.kernel(
            "loss.cross_entropy",
            COLUMNS=columns, CLASSES=classes, PACK=count, TEAM=team, IGNORED=IGNORED,
        )(rows, team, logits, targets, float(scale), losses)  # fmt: skip

    def encode(self, bits: int, values: Array, codes: Array, residual: Array) -> None:
        kernel = self.device.kernel("coding.encode", BITS=bits)
        kernel.over(len(values) * _THREADS_FOR_A_WIRE_BLOCK, values, codes, residual, len(values))

    def decode(self, bits: int, codes: Array, values: Array) -> None:
        kernel = self.device.kernel("coding.decode", BITS=bits)
        kernel.over(len(values) * _THREADS_FOR_A_WIRE_BLOCK, codes, values, len(values))


def _norm_shape(x: Array, *others: Array | None) -> dict[str, Any]:
    width = x.shape[1]
    count = pack(width, x, *others)
    share = runs(width // count, _NORM_THREADS)
    team = WARP * runs(width // count, share * WARP)
    return {"WIDTH": width, "PACK": count, "TEAM": team}
