"""Which of a module's tensors are merged, and how."""

import hashlib
import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mpitrain.comm.world import World
from mpitrain.errors import InputError

Named = dict[str, Tensor]


class Members:
    """Finds the tensors by name each time, so that a module may be moved, compiled or reloaded.

    Tied parameters count once. Sparse buffers, and those that a module does not save, never count.
    """

    def __init__(self, module: nn.Module, average_buffers: bool) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"Rounds takes a torch.nn.Module, not a {type(module).__name__}")
        self._module = module
        parameters, buffers = _named(module.named_parameters()), _named(module.named_buffers())
        for name, tensor in (parameters | buffers).items():
            _require_whole(name, tensor)
        saved = _named(module.state_dict().items())
        self._saved = {n for n, b in buffers.items() if n in saved and b.layout == torch.strided}
        self._trained = _layout({name: p for name, p in parameters.items() if p.requires_grad})
        floats = {name: b for name, b in self.buffers().items() if b.is_floating_point()}
        self._averaged = _layout(floats if average_buffers else {})
        if not self._trained:
            raise InputError("the module has no parameter that requires a gradient")

    def trained(self) -> Named:
        """What the rule acts on. One that is frozen later stays, or the ranks would not meet."""
        parameters = _named(self._module.named_parameters()).items()
        found = {name: p for name, p in parameters if p.requires_grad or name in self._trained}
        return _as_before(found, self._trained)

    def averaged(self) -> Named:
        """The buffers that are replaced by their mean."""
        if not self._averaged:
            return {}
        found = {name: b for name, b in self.buffers().items() if name in self._averaged}
        return _as_before(found, self._averaged)

    def buffers(self) -> Named:
        buffers = _named(self._module.named_buffers())
        return {name: buffer for name, buffer in buffers.items() if name in self._saved}

    def require_alike(self, world: World) -> None:
        """Collective. Names the first tensor in which the ranks' modules differ."""
        mine = [
            f"{'trained ' * (name in self._trained)}{name}, {_describe(*form)}"
            for name, form in _layout(self._everything()).items()
        ]
        for descriptions in itertools.zip_longest(*world.gather(mine), fillvalue="nothing"):
            if len(set(descriptions)) > 1:
                world.require_same("their modules", descriptions[world.rank])

    def copy_the_rest_from_first_rank(self, world: World) -> None:
        """Collective. Only what differs is sent: a frozen base model may be most of the bytes."""
        if world.size == 1:
            return
        merged = self._trained.keys() | self._averaged.keys()
        rest = [tensor for name, tensor in self._everything().items() if name not in merged]
        digests = [hashlib.sha256(_bytes(tensor).numpy().data).digest() for tensor in rest]
        for tensor, *theirs in zip(rest, *world.gather(digests), strict=True):
            if len(set(theirs)) > 1:
                raw = _bytes(tensor)
                world.broadcast(raw.numpy())
                tensor.detach().copy_(raw.view(tensor.dtype).view(tensor.shape))

    def _everything(self) -> Named:
        return _named(self._module.named_parameters()) | self.buffers()


def _named(pairs: Iterable[tuple[str, Tensor]]) -> Named:
    """Without the level that `torch.compile` adds to names."""
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in pairs}


def _layout(tensors: Named) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _describe(shape: torch.Size, dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')} {list(shape)}"


def _as_before(found: Named, before: dict[str, tuple[torch.Size, torch.dtype]]) -> Named:
    """`found` in the order of `before`, whose names, shapes and types it must have."""
    if (now := _layout(found)) != before:
        name = next(name for name in before | now if before.get(name) != now.get(name))
        was, became = (_describe(*at[name]) if name in at else "not merged" for at in (before, now))
        raise InputError(
            f"{name} was {was} when Rounds was made, and is now {became if name in now else 'gone'}"
            ": call finish() before casting, resizing or unfreezing, and make a new Rounds after"
        )
    return {name: found[name] for name in before}


def _require_whole(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError(
            f"{name} has no values yet: load the module, or run it once, before Rounds"
        )
    if hasattr(tensor, "device_mesh") or hasattr(tensor, "_fsdp_flattened"):
        raise InputError(f"{name} is sharded, and Rounds needs the whole module on each rank")


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
