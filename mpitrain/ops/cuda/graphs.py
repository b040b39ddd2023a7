"""Repeats work as one CUDA graph."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import cupy

from mpitrain.ops.cuda.device import Device


class Replay:
    """Each call does the work once.

    The first runs it as it is, which compiles kernels, plans products and makes scratch memory.
    The second records it, and from then on the record is launched.
    """

    def __init__(self, device: Device, work: Callable[[], None]) -> None:
        self._device, self._work = device, work
        self._has_run = False
        self._graph: Any = None
        # A temporary array's memory is in the record, so nothing else may be given it afterwards.
        self._pool = cupy.cuda.MemoryPool()

    def __call__(self) -> None:
        with self._device.current():
            if not self._has_run:
                self._work()
                self._has_run = True
                return
            if self._graph is None:
                self._graph = self._record()
            self._graph.launch(self._device.stream)

    def _record(self) -> Any:
        stream = self._device.stream
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # freeing memory waits for the device, which spoils a recording
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(cupy.cuda.using_allocator(self._pool.malloc))
            # The relaxed mode leaves the progress thread free to make CUDA calls meanwhile.
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            try:
                self._work()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    stream.end_capture()
                raise
            return stream.end_capture()
