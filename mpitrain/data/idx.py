"""Reads IDX, the format of MNIST and its relatives: a type, some big-endian sizes, the values."""

import gzip
import math
from pathlib import Path

import numpy as np

from mpitrain.errors import InputError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP = b"\x1f\x8b"


def read_idx(path: Path) -> np.ndarray:
    """Mapped if it is plain. Browsers unpack downloads but keep `.gz`, so the name is no guide."""
    with path.open("rb") as file:
        start = file.read(4)
    if len(start) < 4:
        raise InputError(f"{path} is cut off: it has only {len(start)} bytes")
    if start.startswith(_GZIP):
        raw = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
    else:
        raw = np.asarray(np.memmap(path, np.uint8, "r"))
    if len(raw) < 4 or raw[:2].any() or raw[2] not in _TYPES or raw[3] == 0:
        raise InputError(
            f"{path} is not IDX: it starts with the bytes {raw[:4].tobytes().hex(' ')}"
        )
    header, dtype = 4 + 4 * int(raw[3]), np.dtype(_TYPES[raw[2]])
    if len(raw) < header:
        raise InputError(f"{path} is cut off at byte {len(raw)}, inside its header")
    shape = raw[4:header].view(">u4").tolist()
    end = header + math.prod(shape) * dtype.itemsize
    if len(raw) != end:
        raise InputError(
            f"{path} {'is cut off at' if len(raw) < end else 'runs on to'} byte {len(raw):,}: "
            f"its header promises an array of shape {tuple(shape)}, which ends at byte {end:,}"
        )
    return raw[header:].view(dtype).reshape(shape)
