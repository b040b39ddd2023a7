"""A test that asks for `backend` or `gpu` runs emulated, and on a real GPU if there is one."""

import contextlib
import functools
import importlib.util
import itertools
import math
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.ranks import ROOT
from mpitrain import ops

EMULATOR = Path(__file__).with_name("emulator")
_SWAPPED = ("cupy", "cudnn", "nvmath", "cuda", "mpitrain.ops.cuda")
_emulated_modules = {}


def _swap_modules(incoming):
    names = [n for n in sys.modules if any(f"{n}.".startswith(f"{top}.") for top in _SWAPPED)]
    outgoing = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(incoming)
    vars(ops).pop("cuda", None)
    if "mpitrain.ops.cuda" in incoming:
        ops.cuda = incoming["mpitrain.ops.cuda"]
    return outgoing


@contextlib.contextmanager
def emulation():
    """Within this, and only within it, NVIDIA's packages are the emulator's."""
    real_modules = _swap_modules(_emulated_modules)
    sys.path.insert(0, str(EMULATOR))
    try:
        yield
    finally:
        sys.path.remove(str(EMULATOR))
        _emulated_modules.update(_swap_modules(real_modules))


@functools.cache
def _why_no_gpu():
    """Only a missing GPU is a reason to skip. With one, whatever else is wrong must fail."""
    if not importlib.util.find_spec("cupy"):
        return "CuPy is not installed"
    import cupy

    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "there is no GPU"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return str(error)


def _is_rehearsal():
    """Whether the emulator has been put on the path, to pass for a real GPU."""
    return EMULATOR in Path(importlib.util.find_spec("cupy").origin).parents


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def backend(request):
    """`env` is what a subprocess needs to get the same kind of GPU."""
    if request.param == "real":
        if reason := _why_no_gpu():
            pytest.skip(reason)
        yield SimpleNamespace(is_real=not _is_rehearsal(), env={})
    else:
        with emulation():
            yield SimpleNamespace(
                is_real=False, env={"PYTHONPATH": f"{EMULATOR}{os.pathsep}{ROOT}"}
            )


@pytest.fixture
def gpu(backend):
    """The claimed GPU's `Ops`."""
    device, _ = ops.choose("cuda")
    yield device
    device.synchronize()


@pytest.fixture(params=[True, False], ids=["fused", "apart"])
def epilogues_win(request, monkeypatch):
    """Every product is timed afresh, and the last rival wins or the first. Ask after the GPU."""
    from mpitrain.ops.cuda import blas

    device, time, turns = ops.choose("cuda")[0], blas.Blas.time, itertools.count()

    def rigged(self, work):
        failed = time(self, work) == math.inf
        return math.inf if failed else next(turns) * (-1 if request.param else 1)

    monkeypatch.setattr(blas, "TUNED_FROM", 0)
    monkeypatch.setattr(blas.Blas, "time", rigged)
    monkeypatch.setattr(device._blas(), "_tuned", {})
    return request.param


@pytest.fixture
def emulated():
    """The claimed `Ops`, for a test of what only the emulator can see."""
    with emulation():
        yield ops.choose("cuda")[0]
