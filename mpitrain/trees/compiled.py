"""How the kernels are compiled, and two instructions that Numba has no spelling for."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# No fastmath: a row's result must not depend on whether it fell in a loop's vectorised part.
kernel: Any = numba.njit(cache=True, nogil=True, error_model="numpy")
# For helpers that only kernels call, which need no wrapper for Python.
helper: Any = numba.njit(
    error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)

_INT32 = ir.IntType(32)
_PAIR = ir.VectorType(ir.IntType(64), 2)


def _element(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def _add_pair(_: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Add two int64 to `array.flat[index]` and its successor, with one vector instruction."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _element(context, builder, array, values[0], values[1])
        address = builder.bitcast(address, _PAIR.as_pointer())
        pair = builder.insert_element(_PAIR(ir.Undefined), values[2], _INT32(0))
        pair = builder.insert_element(pair, values[3], _INT32(1))
        builder.store(builder.add(builder.load(address, align=8), pair), address, align=8)

    return types.void(array, types.intp, types.int64, types.int64), generate


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring `array.flat[index]` into the cache."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _element(context, builder, array, values[0], values[1])
        address = builder.bitcast(address, ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        for_reading, keep_close, as_data = _INT32(0), _INT32(3), _INT32(1)
        builder.call(function, [address, for_reading, keep_close, as_data])

    return types.void(array, types.intp), generate


add_pair: Any = intrinsic(_add_pair)
prefetch: Any = intrinsic(_prefetch)
