"""Vector instructions for kernels, on raw addresses of float32 values. Strides are in bytes."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

# Two AVX2 registers, and one cache line.
LANES = 16
# The side of the square that `transpose` turns.
SQUARE = 8

_FLOAT, _INDEX = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)
_INTERLEAVED = (0, 8, 1, 9, 4, 12, 5, 13)


class _VectorType(types.Type):
    pass


_address, _vector = types.intp, _VectorType("vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))

# The C library's. The first takes an alignment and a size, and gives 0 if it fails.
allocate = types.ExternalFunction("aligned_alloc", _address(types.intp, types.intp))
free = types.ExternalFunction("free", types.void(_address))


def _read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=4)


def _write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=4)


def _shuffle(builder: Any, *pair: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(*pair, ir.VectorType(_INDEX, len(order))(list(order)))


def _typed(signature: Any, emit: Callable[..., Any]) -> Any:
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


@intrinsic
def read(_: Any, address: Any) -> Any:
    return _typed(types.float32(_address), lambda builder, at: _read(builder, at, _FLOAT))


@intrinsic
def load(_: Any, address: Any) -> Any:
    return _typed(_vector(_address), lambda builder, at: _read(builder, at, _VECTOR))


@intrinsic
def store(_: Any, address: Any, value: Any) -> Any:
    """A vector or a single value."""
    return _typed(types.void(_address, value), _write)


@intrinsic
def spread(_: Any, value: Any) -> Any:
    """The same value in every lane."""

    def emit(builder: Any, value: Any) -> Any:
        first = builder.insert_element(ir.Constant(_VECTOR, None), value, _INDEX(0))
        return _shuffle(builder, first, first, order=[0] * LANES)

    return _typed(_vector(types.float32), emit)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(builder: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        name = f"llvm.fmuladd.v{LANES}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

    return _typed(_vector(_vector, _vector, _vector), emit)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start bringing its cache line in. The address need not be valid."""

    def emit(builder: Any, at: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch")
        builder.call(fetch, [builder.inttoptr(at, cgutils.voidptr_t), *map(_INDEX, (0, 3, 1))])

    return _typed(types.void(_address), emit)


@intrinsic
def transpose(_: Any, source: Any, stride: Any, target: Any, target_stride: Any) -> Any:
    """Write the transpose of a SQUARE."""

    def emit(builder: Any, source: Any, stride: Any, target: Any, target_stride: Any) -> None:
        def below(start: Any, stride: Any, rows: int) -> Any:
            return builder.add(start, builder.mul(stride, stride.type(rows)))

        for left in (0, 4):
            # Rows r and r + 4 share a register, so that no later shuffle leaves its half.
            start, four = builder.add(source, source.type(4 * left)), ir.VectorType(_FLOAT, 4)
            halves = [_read(builder, below(start, stride, row), four) for row in range(SQUARE)]
            rows = [_shuffle(builder, *halves[row::4], order=range(SQUARE)) for row in range(4)]
            for _ in range(2):
                rows = [
                    _shuffle(builder, *rows[row::2], order=[half + i for i in _INTERLEAVED])
                    for row in (0, 1)
                    for half in (0, 2)
                ]
            for row, values in enumerate(rows, left):
                _write(builder, below(target, target_stride, row), values)

    return _typed(types.void(*[_address] * 4), emit)


@intrinsic(prefer_literal=True)
def on_stack(_: Any, size: Any) -> Any:
    """The address of so many uncleared bytes, which last until the kernel returns."""

    def emit(builder: Any, _: Any) -> Any:
        # Inlined, each of a caller's calls would take its own bytes of a thread's small stack.
        builder.function.attributes.add("noinline")
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(ir.IntType(8), size.literal_value))
        memory.align = 4 * LANES
        return builder.ptrtoint(memory, cgutils.intp_t)

    return _typed(_address(size), emit)
