"""One GPU: its current stream, scratch memory, and launching kernels on it."""

import functools
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike

from mpitrain.errors import Failure
from mpitrain.ops.base import Array
from mpitrain.ops.cuda.libraries import first_line
from mpitrain.ops.cuda.source import FOLDER, OPTIONS, program, runs

# Threads in a block, for kernels whose threads work alone.
THREADS = 256
_NOT_READY = 600  # cudaErrorNotReady

Extent = int | tuple[int, ...]


class Device:
    def __init__(self, device_id: int) -> None:
        self.id = device_id
        properties = cupy.cuda.runtime.getDeviceProperties(device_id)
        self.name: str = properties["name"].decode()
        self.processors: int = properties["multiProcessorCount"]
        self.bus: str = self.current().pci_bus_id
        # Whether every sum must keep one order, and no choice may rest on a timing.
        self.deterministic = False
        # Whether other ranks work on it too.
        self.is_shared = False
        self._scratch: dict[tuple[Any, ...], Array] = {}

    def current(self) -> Any:
        """A context in which this is the thread's device."""
        return cupy.cuda.Device(self.id)

    @property
    def stream(self) -> Any:
        return cupy.cuda.get_current_stream(self.id)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        with self.current():
            return cupy.zeros(shape, dtype)

    def scratch(self, purpose: str, *shape: int, dtype: DTypeLike = np.float32) -> Array:
        """Working memory for one primitive. It is never freed, since a graph may point to it."""
        key = (purpose, shape, dtype, self.stream.ptr)
        if key not in self._scratch:
            self._scratch[key] = self.zeros(shape, dtype)
        return self._scratch[key]

    def kernel(self, name: str, **constants: Any) -> "Kernel":
        """Kernel `file.function` of the kernels folder, with the constants that its file needs."""
        file, function = name.split(".")
        return Kernel(self, _read(file, **constants), function)


class Kernel:
    """Takes contiguous arrays, None for a null pointer, int for i64 and float for float.

    A NumPy array of one record is a struct.
    """

    def __init__(self, device: Device, text: str, function: str) -> None:
        self._device, self._name = device, (text, function)

    def __call__(self, grid: Extent, block: Extent, *arguments: Any) -> None:
        grid, block = ((each,) if isinstance(each, int) else each for each in (grid, block))
        if 0 not in grid:
            with self._device.current():
                _function(*self._name)(grid, block, tuple(map(_argument, arguments)))

    def over(self, threads: int, *arguments: Any) -> None:
        """Launch at least this many threads, in blocks of THREADS."""
        self(runs(threads, THREADS), THREADS, *arguments)


def is_done(status: int) -> bool:
    """Reads a query's answer. CuPy's `done` takes a fault for "not yet", and a poll never ends."""
    if status not in (0, _NOT_READY):
        raise cupy.cuda.runtime.CUDARuntimeError(status)
    return status == 0


def _argument(value: Any) -> Any:
    if value is None:
        return np.uintp(0)
    if isinstance(value, np.generic):
        return value
    if isinstance(value, int):
        return np.int64(value)
    if isinstance(value, float):
        return np.float32(value)
    if not value.flags.c_contiguous:
        raise ValueError("a kernel was given an array that is not contiguous")
    return value


@functools.cache
def _read(file: str, **constants: Any) -> str:
    return program((FOLDER / f"{file}.cu").read_text(), **constants)


@functools.cache
def _module(text: str) -> Any:
    return cupy.RawModule(code=text, options=OPTIONS)


@functools.cache
def _function(text: str, function: str) -> Any:
    try:
        return _module(text).get_function(function)
    except cupy.cuda.compiler.CompileException as error:
        raise Failure(f"the GPU kernel {function} does not compile: {first_line(error)}") from error
