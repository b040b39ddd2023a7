"""Makes a PyTorch module's parameters, gradients and buffers views of a model's flat arrays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, get_args

import numpy as np
import torch
from torch import nn

from mpitrain.models.parameters import Parameters, Role
from mpitrain.ops import Array
from mpitrain.weights.module_state import (
    is_mask,
    persistent_buffers,
    point_at,
    stored_shape,
    stored_tensors,
)

# Float32 holds every whole number up to this.
_MOST_EXACT = 2**24
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class ModuleViews:
    """Frozen parameters and counters get arrays of their own, which nothing steps or averages."""

    def __init__(
        self,
        module: nn.Module,
        parameters: Parameters,
        classes: int,
        refuse: Callable[[str], NoReturn],
    ) -> None:
        self._module, self._ops, self._refuse = module, parameters.ops, refuse
        self._check_kinds()
        self._tensors = tensors = stored_tensors(module)
        kept = {name: t for name, t in tensors.items() if not isinstance(t, nn.Parameter)}
        trained = {n: t for n, t in tensors.items() if n not in kept and t.requires_grad}
        if not trained:
            refuse("has no parameter that requires a gradient")
        for name, role in self._roles(trained, classes).items():
            parameters.add(name, stored_shape(trained[name]), role)
        parameters.allocate(with_weights=False)

        averaged = {name: each.numel() for name, each in kept.items() if each.is_floating_point()}
        self.buffers, start = self._ops.zeros(sum(averaged.values())), 0
        # All that is stored but not trained, by name.
        self.untrained: dict[str, Array] = {}
        for name, tensor in tensors.items():
            if name in averaged:
                part = self.buffers[start : (start := start + tensor.numel())]
                self.untrained[name] = part.reshape(stored_shape(tensor))
            elif name not in trained:
                self.untrained[name] = self._ops.zeros(stored_shape(tensor))
        self._arrays = parameters.named() | self.untrained
        self.is_blank = any(tensor.is_meta for tensor in tensors.values())
        if not self.is_blank:
            self.take(module)

        self.grads = torch.from_dlpack(parameters.grads)
        self._views = {name: _view(self._arrays[name], each) for name, each in tensors.items()}
        self._grads = {n: _view(grad, trained[n]) for n, grad in parameters.named_grads().items()}
        for buffer in module.buffers():
            kind = torch.float32 if buffer.is_floating_point() else buffer.dtype
            buffer.data = buffer.to(self.grads.device, kind)
        # Whole numbers cannot be views of floats, so they are copied around each pass.
        self._whole = [name for name in kept if name not in averaged]
        for name in tensors.keys() - self._whole:
            point_at(tensors[name], self._views[name])
        for name, grad in self._grads.items():
            tensors[name].grad = grad
        self._places = {name: self._place(name) for name in kept}
        buffers = persistent_buffers(module).items()
        self._masks = {name: each.clone() for name, each in buffers if name not in tensors}

    def take(self, other: nn.Module) -> None:
        """Copy the values of a module like ours."""
        tensors = stored_tensors(other)
        shapes = {name: stored_shape(tensor) for name, tensor in tensors.items()}
        if shapes != {name: array.shape for name, array in self._arrays.items()}:
            self._refuse("has other tensors each time that it is made")
        for name, tensor in tensors.items():
            if not tensor.is_floating_point() and tensor.abs().max() > _MOST_EXACT:
                self._refuse(f"has numbers above {_MOST_EXACT:,} in {name}; {_NOT_PERSISTENT}")
            values = tensor.detach().to("cpu", torch.float32).numpy()
            self._ops.upload(np.ascontiguousarray(values.reshape(shapes[name])), self._arrays[name])

    def give_buffers(self) -> None:
        """Before a pass."""
        for name in self._whole:
            self._tensors[name].copy_(self._views[name].round())

    def take_buffers(self) -> None:
        """After a pass, which may have put a new tensor in a buffer's place."""
        for name, (owner, attribute) in self._places.items():
            ours, found, view = self._tensors[name], getattr(owner, attribute), self._views[name]
            if found is ours and found.data_ptr() == view.data_ptr():
                continue
            if found is None or found.shape != view.shape:
                self._refuse(f"resizes its buffer {name}; {_NOT_PERSISTENT}")
            view.copy_(found.detach())
            if name not in self._whole:
                point_at(ours, view)
            setattr(owner, attribute, ours)

    @contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Around a pass after which the buffers are to be as they were before it."""
        before = {name: self._views[name].clone() for name in self._places}
        yield
        self.take_buffers()
        for name, values in before.items():
            self._views[name].copy_(values)

    def check_intact(self) -> None:
        """After a step: refuse a module that has taken its state out of our hands."""
        now = dict(self._module.named_parameters())
        for name, grad in self._grads.items():
            found = now.get(name)
            if found is None or found.data_ptr() != self._views[name].data_ptr():
                self._refuse(f"gives {name} new memory as it runs: change it in place, with copy_")
            if found.grad is None or found.grad.data_ptr() != grad.data_ptr():
                self._refuse(f"replaces the gradient of {name}: leave that to mpitrain")
        for name in now.keys() - self._tensors.keys():
            if now[name].numel():
                self._refuse(f"makes {name} only as it runs: call it once in the factory")
        for name, buffer in persistent_buffers(self._module).items():
            was = self._masks.get(name)
            if name not in self._tensors and (was is None or not _same(was, buffer)):
                kind = "bool or not finite" if was is not None and is_mask(was) else "empty"
                self._refuse(f"changes its buffer {name}, which starts {kind}; {_NOT_PERSISTENT}")

    def _place(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self._module.get_submodule(path), attribute

    def _check_kinds(self) -> None:
        if isinstance(self._module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            self._refuse(f"is a {type(self._module).__name__}: return the module inside it")
        seen: dict[int, str] = {}
        for name, each in self._module.named_parameters():
            if nn.parameter.is_lazy(each):
                self._refuse(f"has not yet made {name}: call it once in the factory")
            if type(each.data) is not torch.Tensor or not each.is_floating_point():
                kind = f"{type(each).__name__} of {each.dtype}"
                self._refuse(f"has a {kind} as {name}, and a job trains only plain floats")
            if each.data_ptr() and (first := seen.setdefault(each.data_ptr(), name)) != name:
                self._refuse(f"has {first} and {name} in one memory: make them one Parameter")
        for name in self._module.state_dict():
            if name.endswith("_extra_state"):
                self._refuse(f"has {name}, which a checkpoint would lose: keep it in buffers")

    def _roles(self, trained: dict[str, torch.Tensor], classes: int) -> dict[str, Role]:
        tables = {id(weight) for weight in _tables(self._module, classes)}
        filters = {id(m.weight) for m in self._module.modules() if isinstance(m, _CONVOLUTIONS)}

        def role(tensor: torch.Tensor) -> Role:
            if sum(length > 1 for length in tensor.shape) < 2:
                return "vector"
            is_matrix = tensor.ndim == 2 or id(tensor) in filters
            return "hidden" if is_matrix and id(tensor) not in tables else "table"

        roles = {name: role(tensor) for name, tensor in trained.items()}
        for name, chosen in getattr(self._module, "roles", {}).items():
            if name not in roles or chosen not in get_args(Role):
                self._refuse(
                    f"has roles[{name!r}] = {chosen!r}: "
                    f"give a trained parameter one of {get_args(Role)}"
                )
            roles[name] = chosen
        return roles


_NOT_PERSISTENT = "if it need not be saved, register it with persistent=False"


def _tables(module: nn.Module, classes: int) -> Iterator[torch.Tensor]:
    """The embeddings and the head, which is the last layer that has an output for each class."""
    layers = list(module.modules())
    yield from (each.weight for each in layers if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    heads = [e for e in layers if isinstance(e, nn.Linear) and e.out_features == classes]
    head: Any = getattr(module, "get_output_embeddings", lambda: None)()
    yield from (each.weight for each in ([head] if hasattr(head, "weight") else heads[-1:]))


def _view(array: Array, like: torch.Tensor) -> torch.Tensor:
    return torch.from_dlpack(array).view(like.shape)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a.nan_to_num(), b.nan_to_num())
