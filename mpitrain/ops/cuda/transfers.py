"""Copies between the host and a GPU that hold up neither."""

import itertools
import math
import threading
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from mpitrain.ops.base import Array, Mirror
from mpitrain.ops.cuda.device import Device, is_done
from mpitrain.ops.cuda.source import WIDEST_BYTES

# A step uploads about three arrays, so the host can be some ten steps ahead of the device.
SLOTS = 32
SLOT_BYTES = 1 << 20


def pinned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Host memory that the device can reach. CuPy's pool would round it up to a power of two."""
    count, flags = math.prod(shape), runtime.hostAllocPortable | runtime.hostAllocMapped
    try:
        memory = cupy.cuda.PinnedMemory(max(1, count * dtype.itemsize), flags)
    except runtime.CUDARuntimeError as error:
        raise MemoryError(f"cannot pin {count * dtype.itemsize:,} bytes: {error}") from error
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), dtype, count).reshape(shape)


def _event() -> Any:
    # A thread that waits for it sleeps, and leaves its core to MPI.
    return cupy.cuda.Event(block=True, disable_timing=True)


class Uploads:
    """A ring of pinned buffers, which a kernel reads.

    A copy engine would leave a step's batch queued behind a round's whole mean.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        with device.current():
            buffers = pinned((SLOTS, SLOT_BYTES), np.dtype(np.uint8))
            self._slots = itertools.cycle([(buffer, _event()) for buffer in buffers])

    def send(self, host: np.ndarray, out: Array) -> None:
        if not out.flags.c_contiguous:
            raise ValueError("an upload needs a contiguous array to go to")
        values = np.ascontiguousarray(np.broadcast_to(host, out.shape), out.dtype)
        data = values.reshape(-1).view(np.uint8)
        for start in range(0, len(data), SLOT_BYTES):
            piece, address = data[start : start + SLOT_BYTES], out.data.ptr + start
            buffer, was_read = next(self._slots)
            was_read.synchronize()
            buffer[: len(piece)] = piece
            step = math.gcd(WIDEST_BYTES, len(piece), address)
            self._device.kernel("upload.upload", PACK=step).over(
                len(piece) // step, np.uintp(buffer.ctypes.data), np.uintp(address), len(piece)
            )
            with self._device.current():
                was_read.record(self._device.stream)


class PinnedMirror(Mirror):
    """Copies on a stream of its own, which events tie to the compute."""

    def __init__(self, device: Device, array: Array) -> None:
        self.device, self._gpu, self._thread = array, device, threading.get_ident()
        with device.current():
            self.host = pinned(array.shape, array.dtype)
            self._side = cupy.cuda.Stream(non_blocking=True)
            self._computed, self._fetched, self._pushed = _event(), _event(), _event()
        self.host.fill(0)

    def fetch(self) -> None:
        with self._current():
            self._computed.record(self._gpu.stream)
            self._side.wait_event(self._computed)
            self._copy(self.host.ctypes.data, self.device.data.ptr, runtime.memcpyDeviceToHost)
            self._fetched.record(self._side)

    def fetched(self) -> bool:
        with self._current():
            return is_done(runtime.eventQuery(self._fetched.ptr))

    def push(self) -> None:
        with self._current():
            self._copy(self.device.data.ptr, self.host.ctypes.data, runtime.memcpyHostToDevice)
            self._pushed.record(self._side)

    def join(self) -> None:
        with self._current():
            self._gpu.stream.wait_event(self._pushed)

    def _copy(self, target: int, source: int, direction: int) -> None:
        if self.host.nbytes:
            runtime.memcpyAsync(target, source, self.host.nbytes, direction, self._side.ptr)

    def _current(self) -> Any:
        if threading.get_ident() != self._thread:
            # A new thread starts on GPU 0, and going back to that would open a context on it.
            self._gpu.current().use()
        return self._gpu.current()
