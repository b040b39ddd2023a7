"""The CPU's primitives, with the choice of multiplying in bfloat16.

Everything that is kept stays float32. The two sides of a product are rounded just before it.
"""

import llvmlite.binding
import numpy as np
from numba import float32, prange

from mpitrain.ops.base import Array, require_bias_to_fit, require_shapes_to_fit
from mpitrain.ops.cpu import CpuOps, onednn
from mpitrain.ops.cpu.coding import to_bfloat16
from mpitrain.ops.cpu.compile import Kernel

# With a shorter side, rounding the operands takes longer than multiplying them.
SHORTEST_SIDE = 16


def has_instructions() -> bool:
    """Whether this processor multiplies in bfloat16. Those with AMX have these too."""
    return bool(llvmlite.binding.get_host_cpu_features().get("avx512bf16"))


@Kernel
def _round(values: np.ndarray, scale: float, out: np.ndarray) -> None:
    for i in prange(len(values)):
        out[i] = to_bfloat16(float32(scale) * values[i])


class MixedOps(CpuOps):
    """`precision` may be changed between steps.

    Stacks stay in float32: they are Muon's, whose short cut for oblong matrices needs it.
    """

    def __init__(self) -> None:
        self._operands = [np.zeros(0, np.uint16), np.zeros(0, np.uint16)]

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
        if self._rounds(a, b, out) and beta in (0, 1):
            require_shapes_to_fit(a, transpose_a, b, transpose_b, out)
            a, b = self._rounded(0, a, alpha), self._rounded(1, b)
            a, b = a.T if transpose_a else a, b.T if transpose_b else b
            onednn.multiply(a, b, None, out, add=beta == 1)
        else:
            super().matmul(
                a, b, out, transpose_a=transpose_a, transpose_b=transpose_b, alpha=alpha, beta=beta
            )

    def linear(self, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
        if bias is not None and self._rounds(x, weight, out):
            require_shapes_to_fit(x, False, weight, True, out)
            require_bias_to_fit(bias, out)
            x, weight = self._rounded(0, x), self._rounded(1, weight)
            onednn.multiply(x, weight.T, bias.reshape(1, -1), out, add=False)
        else:
            super().linear(x, weight, bias, out)

    def _rounds(self, a: Array, b: Array, out: Array) -> bool:
        """Arrays of any other layout or type are left to the float32 product, or its refusal."""
        return (
            self.precision == "bfloat16"
            and out.ndim == 2
            and min(*a.shape, *out.shape) >= SHORTEST_SIDE
            and all(each.flags.c_contiguous and each.dtype == self.dtype for each in (a, b, out))
        )

    def _rounded(self, side: int, matrix: np.ndarray, scale: float = 1.0) -> np.ndarray:
        """Valid until the next product."""
        if self._operands[side].size < matrix.size:
            self._operands[side] = self.zeros(matrix.size, np.uint16)
        rounded = self._operands[side][: matrix.size]
        _round(matrix.reshape(-1), float(scale), rounded)
        return rounded.reshape(matrix.shape)
