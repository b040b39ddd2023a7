"""Hears requests to stop: SIGUSR1, SIGTERM, Ctrl-C and a near time limit."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING

from mpitrain.errors import Stopped

if TYPE_CHECKING:
    from mpitrain.comm.world import World

SIGNALS = {signal.SIGUSR1: "SIGUSR1", signal.SIGTERM: "SIGTERM", signal.SIGINT: "Ctrl-C"}
# A launcher may pass on a Ctrl-C that the terminal has also delivered. A later one is a person's.
ECHO_SECONDS = 1.0


@dataclass
class _Heard:
    reason: str | None = None
    interrupted_at: float = math.inf
    deadline: float = math.inf
    progress: bool = False


_heard: _Heard | None = None


@contextmanager
def listening() -> Iterator[None]:
    """Inside, a stop signal only sets a flag. Blocks may nest: the outermost owns the flag."""
    global _heard
    if _heard or threading.current_thread() is not threading.main_thread():
        yield
        return
    _heard = _Heard()
    handlers = {number: signal.signal(number, _note_signal) for number in SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _heard = None


def asked() -> str | None:
    """Why this rank has been asked to stop, if it has. Other ranks may not have heard yet."""
    if _heard and not _heard.reason and time.monotonic() > _heard.deadline:
        _heard.reason = "the time limit"
    return _heard.reason if _heard else None


def stop_if_asked(world: "World", when: str) -> None:
    """Raise `Stopped` on every rank if any was asked. Collective. `when` is like "after 3 runs"."""
    for reason in filter(None, world.gather(asked())):
        error = Stopped(f"stopped by {reason} {when}; the same command carries on")
        error.shared = True
        raise error


def stop_in(seconds: float) -> None:
    """Behave as if a signal came this long from now."""
    if _heard:
        _heard.deadline = time.monotonic() + seconds


def note_progress() -> None:
    """Say that work is safely on disk, so that another start would not begin where this one did."""
    if _heard:
        _heard.progress = True


def made_progress() -> bool:
    return bool(_heard and _heard.progress)


def _note_signal(number: int, frame: FrameType | None) -> None:
    assert _heard
    _heard.reason = _heard.reason or SIGNALS[signal.Signals(number)]
    if number == signal.SIGINT:
        _heard.interrupted_at = min(_heard.interrupted_at, time.monotonic())
        if time.monotonic() > _heard.interrupted_at + ECHO_SECONDS:
            raise Stopped("interrupted again, so nothing more was saved")
