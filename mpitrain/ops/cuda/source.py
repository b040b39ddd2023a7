"""The text that the compiler gets: kernels/common.cuh, then constants, then some kernels."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.ops.base import Array

FOLDER = Path(__file__).with_name("kernels")
OPTIONS = ("--std=c++17",)
# The most that one instruction loads.
WIDEST_BYTES = 16

_C_TYPES = {"bfloat16": "bf16", "float32": "float", "float64": "double", "int32": "int"}


def c_type(dtype: np.dtype) -> str:
    return _C_TYPES[dtype.name]


def program(kernels: str, **constants: Any) -> str:
    """Shapes are constants, so that loops unroll and rows stay in registers."""
    defines = [
        f"#define {name} {c_type(value) if isinstance(value, np.dtype) else value}\n"
        for name, value in constants.items()
    ]
    return "".join([(FOLDER / "common.cuh").read_text(), *defines, kernels])


def pack(length: int, *arrays: Array | None, most: int = 8) -> int:
    """How many values a thread can load at once from each array, whose rows have this length."""
    count = math.gcd(length, most)
    for array in arrays:
        while array is not None and array.data.ptr % min(count * array.itemsize, WIDEST_BYTES):
            count //= 2
    return count


def runs(count: int, each: int) -> int:
    """How many runs of `each` it takes to cover `count`."""
    return -(-count // each)


def lanes(packs: int) -> int:
    """The fewest threads of a warp, a power of two, that have one pack each, or else all 32."""
    return min(32, 1 << (packs - 1).bit_length())
