"""Scalar functions in forms that the compiler can vectorise."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, types, uint32
from numba.extending import intrinsic

from mpitrain.ops.cpu.compile import inlined

ZERO, HALF, ONE, TWO = map(np.float32, (0, 0.5, 1, 2))

_LOG2_E = np.float32(1 / math.log(2))
_LN_2 = np.float32(math.log(2))
# The floor keeps later products clear of subnormal numbers, which are slow.
_LOWEST, _HIGHEST = np.float32(-60), np.float32(80)
_C2, _C3, _C4, _C5, _C6 = (np.float32(1 / math.factorial(n)) for n in range(2, 7))


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.uint32), generate


@intrinsic
def to_bits(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.IntType(32))

    return types.uint32(types.float32), generate


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """max(a, b), which may drop a NaN and can therefore be vectorised as a reduction."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        single = ir.FloatType()
        kind = ir.FunctionType(single, [single, single])
        maximum = builder.module.declare_intrinsic("llvm.maxnum", [single], kind)
        return builder.call(maximum, arguments, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate


@inlined
def exp(x: Any) -> Any:
    """eˣ as 2ⁿ eʳ with a short series for eʳ; a call to the C library would stay scalar."""
    x = _LOWEST if x < _LOWEST else x
    x = _HIGHEST if x > _HIGHEST else x
    n = np.rint(x * _LOG2_E)
    r = x - n * _LN_2
    series = ONE + r * (ONE + r * (_C2 + r * (_C3 + r * (_C4 + r * (_C5 + r * _C6)))))
    # Adding 2²³ leaves the biased exponent in the low bits, with no conversion to trip over a NaN.
    return series * from_bits(uint32(to_bits(n + float32(2**23 + 127)) << 23))
