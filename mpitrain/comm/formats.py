"""The wire formats' names and sizes."""

from typing import Literal

WireName = Literal["float32", "bfloat16", "int8", "int4", "int2"]

# From the widest to the narrowest.
BITS: dict[WireName, int] = {"float32": 32, "bfloat16": 16, "int8": 8, "int4": 4, "int2": 2}


def block_bytes(wire: WireName) -> int:
    """The size of 64 values, which on the integer wires includes their bfloat16 scale."""
    return 8 * BITS[wire] + (2 if wire.startswith("int") else 0)
