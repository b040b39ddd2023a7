"""Makes a Model of a plain object that has `params`, `grads` and `loss_and_grad`.

Its arrays are copied to and from ours around each call. So it may keep them in any float type,
under other names too, and replace `grads` rather than fill them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, get_args

import numpy as np

from mpitrain.data.base import Batch
from mpitrain.errors import InputError
from mpitrain.models.base import Model
from mpitrain.models.parameters import Role
from mpitrain.ops import Array, Ops
from mpitrain.ops.base import IGNORED
from mpitrain.util.user_code import blaming

_NAME = re.compile(r"\w[\w.-]*")


class Plain(Model):
    uses_only_ops = False

    def __init__(
        self, ops: Ops, made: Any, make: Callable[[int], Any], file: Path, called: str
    ) -> None:
        super().__init__(ops)
        self.theirs, self._make, self._file, self._called = made, make, file, called
        self._rehearsed = False
        if not callable(getattr(made, "loss_and_grad", None)):
            self._refuse(f"is a {type(made).__name__} without a method loss_and_grad(batch)")
        params, buffers = self._arrays("params"), self._arrays("buffers")
        if not params:
            self._refuse("has no params: they should be an array, or a dict of arrays")
        for name in params.keys() & buffers.keys():
            self._refuse(f"has both a parameter and a buffer called {name}")
        for name, role in self._roles(params).items():
            self.parameters.add(name, params[name].shape or (1,), role)
        self.parameters.allocate(with_weights=False)

        self.buffers, start = ops.zeros(sum(array.size for array in buffers.values())), 0
        self._views = {"params": self.parameters.named(), "grads": self.parameters.named_grads()}
        self._views["buffers"] = {}
        for name, array in buffers.items():
            view = self.buffers[start : start + array.size]
            self._views["buffers"][name] = view.reshape(array.shape or (1,))
            start += array.size
        self._take("params", "buffers")

    def initialize(self, seed: int) -> None:
        self.theirs = self._make(seed)
        self._take("params", "buffers")

    def named_buffers(self) -> dict[str, Array]:
        return self._views["buffers"]

    def loss_and_grad(self, batch: Batch) -> Array:
        return self.exact_loss_and_grad(batch).astype(np.float32)

    def exact_loss_and_grad(self, batch: Batch) -> Array:
        """With the loss in whatever precision it was worked out."""
        if not self._rehearsed:
            self._rehearse(batch)
        self._give("params", "buffers")
        loss = self._loss(batch)
        self._take("grads", "buffers")
        return loss

    def evaluate(self, batch: Batch) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for part in self._without_padding(batch):
            for name, mean in self._means(part).items():
                sums[name] += mean * part.targets.size
        return dict(sums)

    def _without_padding(self, batch: Batch) -> Iterator[Batch]:
        """The batch in parts that have no IGNORED target. Text is padded only at a window's end."""
        counted = self.ops.to_host(batch.targets).reshape(len(batch.targets), -1) != IGNORED
        lengths = counted.sum(axis=1)
        for length in np.unique(lengths[lengths > 0]).tolist():
            rows = self.ops.xp.asarray(np.flatnonzero(lengths == length))
            is_text = batch.targets.ndim > 1
            yield Batch(*((array[:, :length] if is_text else array)[rows] for array in batch))

    def _loss(self, batch: Batch) -> Array:
        with blaming(self._file, f"loss_and_grad, on inputs of shape {batch.inputs.shape},"):
            loss = self.theirs.loss_and_grad(batch)
        if not _is_number(loss):
            self._refuse(f"should give the mean loss alone from loss_and_grad, not {_kind(loss)}")
        return self.ops.xp.asarray(loss).reshape(1)

    def _means(self, batch: Batch) -> dict[str, float]:
        self._give("params", "buffers")
        if not hasattr(self.theirs, "evaluate"):
            return {"loss": float(self._loss(batch)[0])}
        with blaming(self._file, f"evaluate, on inputs of shape {batch.inputs.shape},"):
            means = self.theirs.evaluate(batch)
        means = means if isinstance(means, Mapping) else {"loss": means}
        if "loss" not in means or "targets" in means or not all(map(_is_number, means.values())):
            found = ", ".join(f"{name}: {_kind(value)}" for name, value in means.items())
            self._refuse(f'should give numbers from evaluate, one called "loss", not {{{found}}}')
        return {str(name): self.ops.xp.asarray(mean).item() for name, mean in means.items()}

    def _rehearse(self, batch: Batch) -> None:
        """Find out now, rather than after training, if validation's odd batches would go wrong."""
        self._rehearsed = True
        short = [a[:, : max(1, a.shape[1] - 1)] for a in batch] if batch.targets.ndim > 1 else batch
        once, twice = (self._means(Batch(*(a[[0] * n] for a in short))) for n in (1, 2))
        for name, value in once.items():
            if value and math.isclose(twice.get(name, 0), 2 * value, rel_tol=0.01):
                self._refuse(f"gives the {name} as a sum over the batch, and should give its mean")

    def _roles(self, params: dict[str, Array]) -> dict[str, Role]:
        roles: dict[str, Role] = {
            n: "hidden" if a.ndim > 1 else "vector" for n, a in params.items()
        }
        if not isinstance(self.theirs.params, Mapping):
            roles = dict.fromkeys(params, "table")
        for name, role in getattr(self.theirs, "roles", {}).items():
            if name not in params:
                self._refuse(f"has roles[{name!r}], but no such entry in params")
            if role not in get_args(Role):
                self._refuse(f"has roles[{name!r}] = {role!r}, not one of {get_args(Role)}")
            roles[name] = role
        return roles

    def _arrays(self, group: str) -> dict[str, Array]:
        """Their `params`, `grads` or `buffers`, as a dict even if it is a lone array."""
        found, xp = getattr(self.theirs, group, None), self.ops.xp
        if found is None:
            return {}
        lone = "buffers" if group == "buffers" else "params"
        arrays = found if isinstance(found, Mapping) else {lone: found}
        for name, array in arrays.items():
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                self._refuse(f"has {group}[{name!r}]: use letters, digits, dots and underscores")
            kinds = (xp.ndarray, np.floating) if group == "grads" else xp.ndarray
            if not isinstance(array, kinds) or array.dtype.kind != "f":
                label = f"{group}[{name!r}]" if arrays is found else group
                self._refuse(
                    f"has {_kind(array)} as {label}, which should be a {xp.__name__} array of "
                    "floats (the factory's argument xp is the library for this device)"
                )
        return {name: array for name, array in arrays.items() if array.size}

    def _pairs(self, group: str) -> Iterator[tuple[Array, Array]]:
        ours, theirs = self._views[group], self._arrays(group)
        if ours.keys() != theirs.keys():
            self._refuse(f"should have {group} for {list(ours)}, and has them for {list(theirs)}")
        for name, array in theirs.items():
            if (array.shape or (1,)) != ours[name].shape:
                self._refuse(
                    f"has {group}[{name!r}] of shape {array.shape}, not {ours[name].shape}"
                )
            yield ours[name].reshape(array.shape), array

    def _take(self, *groups: str) -> None:
        for group in groups:
            for ours, theirs in self._pairs(group):
                ours[...] = theirs

    def _give(self, *groups: str) -> None:
        for group in groups:
            for ours, theirs in self._pairs(group):
                theirs[...] = ours

    def _refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self._file}: {self._called} {problem}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (hasattr(value, "dtype") and value.size == 1)


def _kind(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        library = type(value).__module__.partition(".")[0]
        return f"{library}'s {value.dtype} of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
