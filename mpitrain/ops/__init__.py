"""The primitives under models, optimizers and rules: once for the CPU and once for CUDA."""

import functools
from collections.abc import Callable

import numpy as np

from mpitrain.errors import InputError
from mpitrain.ops.base import Array, Ops

__all__ = ["Array", "Ops", "all_finite", "change_on_host", "choose", "host", "of"]


@functools.cache
def host() -> Ops:
    from mpitrain.ops.cpu import CpuOps

    return CpuOps()


def of(array: Array) -> Ops:
    """The primitives of the device that holds `array`."""
    if isinstance(array, np.ndarray):
        return host()
    import mpitrain.ops.cuda as cuda

    return cuda.on_device(array.device.id)


def all_finite(array: Array) -> bool:
    """Waits for the device. The extremes carry any NaN or infinity, and need no scratch array."""
    return array.size == 0 or bool(np.isfinite([float(array.min()), float(array.max())]).all())


def change_on_host(array: Array, change: Callable[[np.ndarray], None]) -> None:
    """Apply an in-place NumPy operation to an array on any device."""
    device = of(array)
    values = device.to_host(array)
    change(values)
    if values is not array:
        device.upload(values, array)


def choose(device: str, local_rank: int = 0, deterministic: bool = False) -> tuple[Ops, str]:
    """The primitives for a job's `device`, and a phrase that says what was chosen."""
    if device == "cpu":
        return host(), "the CPU"
    try:
        import mpitrain.ops.cuda as cuda

        ops = cuda.claim(local_rank, deterministic)
    except ImportError as error:
        obstacle = f"{error}; GPUs need the cuda12 or cuda13 extra"
    except InputError as error:
        obstacle = str(error)
    else:
        return ops, ops.description
    if device == "cuda":
        raise InputError(f'train.device is "cuda", but there is no usable GPU: {obstacle}')
    return host(), f"the CPU (no usable GPU: {obstacle})"
