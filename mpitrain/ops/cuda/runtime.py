"""The part of a GPU's primitives that moves memory and schedules work. It needs only CuPy."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike

from mpitrain.ops.base import Array, Mirror, Ops
from mpitrain.ops.cuda.columns import ColumnSums
from mpitrain.ops.cuda.device import Device, Kernel, is_done
from mpitrain.ops.cuda.graphs import Replay
from mpitrain.ops.cuda.source import WIDEST_BYTES, c_type, pack, runs
from mpitrain.ops.cuda.transfers import PinnedMirror, Uploads
from mpitrain.ops.cuda.translate import ABSENT, KERNEL_NAME, Operand, parse, translate
from mpitrain.ops.elementwise import elementwise, prange

_c_type = functools.cache(c_type)


@elementwise
def _copy(out: Array, source: Array) -> None:
    for i in prange(out.size):
        out[i] = source[i]


class Runtime(Ops):
    name = "cuda"
    precision = "bfloat16"
    xp = cupy

    def __init__(self, device_id: int) -> None:
        self.device = Device(device_id)
        self.column_sums = ColumnSums(self.device)
        self.description = f"GPU {device_id} ({self.device.name})"

    @functools.cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        return self.device.zeros(shape, dtype)

    def cast(self, source: Array, out: Array) -> None:
        if out is not source:
            _copy(out, source)

    @functools.cached_property
    def _uploads(self) -> Uploads:
        return Uploads(self.device)

    def upload(self, host: np.ndarray, out: Array) -> None:
        self._uploads.send(host, out)

    def to_host(self, array: Array) -> np.ndarray:
        """bfloat16, which NumPy lacks, comes as float32."""
        with self.device.current():
            values = array.get()
        return values.astype(np.float32) if values.dtype.name == "bfloat16" else values

    def mirror(self, array: Array) -> Mirror:
        return PinnedMirror(self.device, array)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        can_be_recorded = self.device.stream.ptr != 0  # unlike the default stream
        return Replay(self.device, work) if can_be_recorded else work

    def is_idle(self) -> bool:
        with self.device.current():
            return is_done(cupy.cuda.runtime.streamQuery(self.device.stream.ptr))

    def synchronize(self) -> None:
        with self.device.current():
            self.device.stream.synchronize()

    def run_elementwise(self, function: FunctionType, arguments: Sequence[Any]) -> None:
        size = arguments[parse(function).leader].size
        real = np.float64 if arguments[0].dtype == np.float64 else np.float32
        operands: list[Operand | None] = []
        positions: dict[int, int] = {}
        values, spanning = [], []
        for position, each in enumerate(arguments):
            if isinstance(each, cupy.ndarray):
                same_as = positions.setdefault(each.data.ptr, position) if each.size else position
                operands.append(Operand(_c_type(each.dtype), same_as, each.size >= size))
                values += [each, each.size]
                spanning += [each] * (each.size >= size)
            elif each is None:
                operands.append(Operand(ABSENT, position, False))
                values += [None, 0]
            else:
                operands.append(None)
                values.append(real(each))
        if size:
            most = WIDEST_BYTES // max(each.itemsize for each in spanning)
            count = pack(most, *spanning, most=most)
            text = translate(function, tuple(operands), count)
            Kernel(self.device, text, KERNEL_NAME).over(runs(size, count), *values)
