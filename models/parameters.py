"""A model's parameters: one flat float32 array, with a named view of each."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from mpitrain.ops import Array, Ops

# Muon takes the hidden matrices, and weight decay takes those and the tables.
Role = Literal["hidden", "table", "vector"]

_ALIGNMENT = 16  # values; a cache line, and more than a GPU's widest load


@dataclass
class Parameter:
    """One tensor, initially normal with the given mean and deviation."""

    name: str
    shape: tuple[int, ...]
    role: Role
    mean: float
    deviation: float
    # The views below have this many rows; those beyond `shape` stay zero.
    padded_rows: int

    value: Array = None
    grad: Array = None
    weight: Array = None  # `value` as products read it

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return (self.padded_rows, *self.shape[1:])


class Stack(NamedTuple):
    """Hidden matrices of one shape, which lie side by side."""

    span: slice
    count_rows_columns: tuple[int, int, int]


class Parameters:
    """Layers `add` theirs, then `allocate` lays them out: hidden matrices, tables, vectors."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.each: list[Parameter] = []
        self._weights_are_fresh = False

    def add(
        self,
        name: str,
        shape: tuple[int, ...],
        role: Role,
        *,
        mean: float = 0.0,
        deviation: float = 0.0,
        padded_rows: int | None = None,
    ) -> Parameter:
        self.each.append(Parameter(name, shape, role, mean, deviation, padded_rows or shape[0]))
        return self.each[-1]

    def allocate(self, with_weights: bool = True) -> None:
        """Without weights, for a model that does its own multiplying, `weight` is `value`."""
        starts = self._lay_out()
        self.values, self.grads = self.ops.zeros(self.size), self.ops.zeros(self.size)
        self.weights = self.ops.low_precision(self.values) if with_weights else self.values
        self.has_copy = self.weights is not self.values
        for parameter in self.each:
            start, shape = starts[parameter.name], parameter.padded_shape
            parameter.value, parameter.grad, parameter.weight = (
                flat[start : start + math.prod(shape)].reshape(shape)
                for flat in (self.values, self.grads, self.weights)
            )

    def _lay_out(self) -> dict[str, int]:
        starts, self.size = {}, 0
        self.stacks: list[Stack] = []
        self.spans: dict[str, slice] = {}
        for role in ("hidden", "table", "vector"):
            role_start = self.size
            ordered = sorted((p for p in self.each if p.role == role), key=lambda p: p.padded_shape)
            for shape, alike in itertools.groupby(ordered, key=lambda p: p.padded_shape):
                names, start = [parameter.name for parameter in alike], self.size
                for name in names:
                    starts[name] = self.size
                    self.size += math.prod(shape)
                if role == "hidden":
                    stacked = (len(names), shape[0], math.prod(shape[1:]))
                    self.stacks.append(Stack(slice(start, self.size), stacked))
                self.size += -self.size % _ALIGNMENT
            self.spans[role] = slice(role_start, self.size)
        return starts

    def initialize(self, seed: int) -> None:
        """Drawn on the host, so that every rank and device starts from the same values."""
        self.values.fill(0)
        random = np.random.default_rng(seed)
        for parameter, view in zip(self.each, self.named().values(), strict=True):
            values = np.full(parameter.shape, parameter.mean, np.float32)
            if parameter.deviation:
                values += parameter.deviation * random.standard_normal(parameter.shape, np.float32)
            self.ops.upload(values, view)

    def refresh_weights(self, start: int = 0, stop: int | None = None) -> None:
        """Bring the copy that products read up to date, whoever changed the values."""
        if self.has_copy and not self._weights_are_fresh:
            self.ops.cast(self.values[start:stop], self.weights[start:stop])

    @contextmanager
    def with_fresh_weights(self, are_fresh: bool) -> Iterator[None]:
        """Inside, the caller may vouch for the copy, which spares `refresh_weights` its pass."""
        self._weights_are_fresh = are_fresh
        try:
            yield
        finally:
            self._weights_are_fresh = False

    def named(self) -> dict[str, Array]:
        return {p.name: p.value[: p.shape[0]] for p in self.each}

    def named_grads(self) -> dict[str, Array]:
        return {p.name: p.grad[: p.shape[0]] for p in self.each}
