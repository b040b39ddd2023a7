"""Keeps non-blocking transfers moving while the main thread computes."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from mpitrain.comm.library import MPI

# Often enough to keep a socket's buffer full, for a few percent of one core.
POLL_SECONDS = 1e-3
# A wait longer than this is the link's doing, and spinning would only take others' cores.
SPIN_SECONDS = 2e-3
NAP_SECONDS = 1e-4

# A transfer is written as a generator that yields whenever it can only wait.
Steps = Iterator[None]


def until_complete(requests: Sequence[MPI.Request]) -> Steps:
    """Yield until every request is done. (MPICH's `Testall` rejects persistent collectives.)"""
    for request in requests:
        while not request.Test():
            yield


def until(condition: Callable[[], bool]) -> Steps:
    while not condition():
        yield


class Transfer:
    """Communication under way, which any thread may push forward."""

    # What the main thread is blocked on, if anything, and how many such waits have begun.
    awaited: "ClassVar[Transfer | None]" = None
    waits: ClassVar[int] = 0
    # Called all through a long wait, which it may end by raising.
    interrupt: ClassVar[Callable[[], None] | None] = None

    def __init__(self, what: str, steps: Steps) -> None:
        self.what = what
        self.started = time.perf_counter()
        self.seconds = 0.0
        self.done = False
        self._steps = steps
        self._lock = threading.Lock()
        self._error: Exception | None = None

    def advance(self) -> bool:
        """Do what can be done without waiting, and say whether that was all."""
        with self._lock:
            if not self.done:
                try:
                    next(self._steps)
                except Exception as error:
                    self._error = None if isinstance(error, StopIteration) else error
                    self.seconds = time.perf_counter() - self.started
                    self.done = True
        return self.done

    def continue_in_background(self) -> None:
        if not self.advance():
            _background.add(self)

    def wait(self) -> None:
        """Drive the transfer to its end from this thread."""
        Transfer.awaited = self
        Transfer.waits += 1
        spin_until = time.perf_counter() + SPIN_SECONDS
        try:
            while not self.advance():
                if time.perf_counter() < spin_until:
                    os.sched_yield()
                    continue
                if Transfer.interrupt:
                    Transfer.interrupt()
                time.sleep(NAP_SECONDS)
        finally:
            Transfer.awaited = None
        if self._error:
            raise self._error


class _ProgressThread:
    """MPI moves data only while something calls it, so this thread polls what is in flight."""

    def __init__(self) -> None:
        self._transfers: list[Transfer] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._stopping = False

    def add(self, transfer: Transfer) -> None:
        with self._changed:
            self._transfers.append(transfer)
            self._changed.notify()
        if self._thread is None:
            self._thread = threading.Thread(target=self._poll, name="mpi-progress", daemon=True)
            self._thread.start()
            atexit.register(self._stop, self._thread)

    def _poll(self) -> None:
        while not self._stopping:
            with self._changed:
                self._transfers = [each for each in self._transfers if not each.advance()]
                self._changed.wait_for(lambda: self._transfers or self._stopping)
            time.sleep(POLL_SECONDS)

    def _stop(self, thread: threading.Thread) -> None:
        """No thread may be inside MPI when it is finalised."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        thread.join()


_background = _ProgressThread()
