"""Some tensors as the one flat NumPy or CuPy array that a rule works on."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mpitrain.errors import InputError
from mpitrain.ops import Array
from mpitrain.torch.members import Named


class FlatCopy:
    """`read`, work on `array`, `write` if it changed, then `release`.

    The tensors keep their own storage and layout, so nothing that points at them goes stale.

    With `keep_remainders`, the copy holds between uses what 16-bit tensors could not. The rule then
    sees only what the optimizer did, and outer steps too small for the type still add up.
    """

    def __init__(
        self, tensors: Named, dtype: torch.dtype, device: torch.device, keep_remainders: bool
    ) -> None:
        reals = _reals(tensors)
        sizes = [real.numel() for real in reals]
        flat = torch.zeros(sum(sizes), dtype=dtype, device=device)
        self.array: Array = _cupy().from_dlpack(flat) if flat.is_cuda else flat.numpy()
        parts = zip(flat.split(sizes or [0]), reals, strict=False)
        self._views = [part.view(real.shape) for part, real in parts]
        self.remainders: Named = {
            name: view
            for name, view, real in zip(tensors, self._views, reals, strict=True)
            if keep_remainders and real.itemsize < 4
        }

    def read(self, tensors: Named) -> None:
        if not self.remainders:
            _copy(self._views, _reals(tensors))
            return
        for name, view, real in zip(tensors, self._views, _reals(tensors), strict=True):
            if name in self.remainders:
                view.add_(real.to(view.device))
            else:
                view.copy_(real)

    def write(self, tensors: Named) -> None:
        _copy(_reals(tensors), self._views)

    def release(self, tensors: Named) -> None:
        for name, view in self.remainders.items():
            view.sub_(_real(tensors[name]).to(view.device))


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Turn autograd off, and queue CuPy's work in line with PyTorch's."""
    with torch.no_grad():
        if device.type == "cuda":
            cuda, handle = _cupy().cuda, torch.cuda.current_stream(device).cuda_stream
            # Older releases of PyTorch do not speak the stream protocol themselves.
            stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
            with torch.cuda.device(device), cuda.Device(device.index):  # noqa: SIM117
                with cuda.Stream.from_external(stream):
                    yield
        else:
            yield


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise InputError(
            "rounds on a GPU need CuPy: install mpitrain with its `cuda12` or `cuda13` extra, "
            'or keep them on the host with device="cpu"'
        ) from error
    return cupy


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _reals(tensors: Named) -> list[Tensor]:
    return [_real(tensor) for tensor in tensors.values()]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)  # on a GPU, a few launches for them all
