"""Divides a run's time among its phases."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Each moment counts towards one phase: the innermost, or else `startup`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase, self._since = "startup", time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def read(self, name: str) -> float:
        self._switch(self._phase)
        return self.seconds[name]

    def _switch(self, name: str) -> str:
        now, previous = time.perf_counter(), self._phase
        self.seconds[previous] += now - self._since
        self._phase, self._since = name, now
        return previous
