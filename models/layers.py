"""Layers that all models use. Each keeps what its backward pass needs."""

import functools

import numpy as np

from mpitrain.models.parameters import Parameter, Parameters, Role
from mpitrain.ops import Array, Ops
from mpitrain.ops.base import Activation


class Workspace:
    """What the layers of one model share: the device, the parameters and scratch memory."""

    def __init__(self, parameters: Parameters, rows: int) -> None:
        self.ops: Ops = parameters.ops
        self.parameters = parameters
        self.rows = rows
        # One array for each purpose, valid only until the next layer uses it.
        self.scratch = functools.cache(lambda purpose, columns: self.kept(columns))

    def kept(self, columns: int) -> Array:
        """Activations that last until the backward pass."""
        return self.ops.activations(self.rows, columns)


def value_of(parameter: Parameter | None) -> Array | None:
    return parameter and parameter.value


def grad_of(parameter: Parameter | None) -> Array | None:
    return parameter and parameter.grad


class Linear:
    def __init__(
        self,
        space: Workspace,
        name: str,
        inputs: int,
        outputs: int,
        *,
        deviation: float,
        bias: bool,
        role: Role = "hidden",
    ) -> None:
        self.ops, add = space.ops, space.parameters.add
        self.matrix = add(f"{name}.weight", (outputs, inputs), role, deviation=deviation)
        self.bias = add(f"{name}.bias", (outputs,), "vector") if bias else None

    def forward(self, x: Array, out: Array) -> Array:
        """Writes as many rows of `out` as `x` has, and returns those."""
        self.x, out = x, out[: len(x)]
        self.ops.linear(x, self.matrix.weight, self.bias and self.bias.weight, out)
        return out

    def forward_and_activate(self, kind: Activation, x: Array, before: Array, out: Array) -> None:
        self.x, bias = x, self.bias and self.bias.weight
        self.ops.linear_activate(kind, x, self.matrix.weight, bias, before[: len(x)], out)

    def backward(
        self, dout: Array, dx: Array | None, sum_bias: bool = True, add: bool = False
    ) -> Array:
        """With `add`, the matrix's gradient is added to the one that it has."""
        self.ops.matmul(dout, self.x, self.matrix.grad, transpose_a=True, beta=float(add))
        if self.bias and sum_bias:
            self.ops.sum_rows(dout, self.bias.grad)
        if dx is not None:
            self.ops.matmul(dout, self.matrix.weight, dx)
        return dx


class CrossEntropy:
    """The mean loss of some logits, which it replaces with their gradient."""

    def __init__(self, space: Workspace, classes: int) -> None:
        self.ops, self.classes = space.ops, classes
        self.losses, self.mean = self.ops.zeros(space.rows), self.ops.zeros(1)

    def forward(self, logits: Array, targets: Array, first: int = 0, share: float = 1.0) -> Array:
        """`logits` may be the batch's rows from `first` on; the mean comes with the last of them.

        The gradient is that of `share` times the mean.
        """
        count, rows = len(self.losses), slice(first, first + len(logits))
        targets, losses = targets.reshape(-1)[rows], self.losses[rows]
        self.ops.cross_entropy(logits, targets, self.classes, share / count, losses)
        if rows.stop == count:
            self.ops.total(self.losses, self.mean, 1 / count)
        return self.mean

    def total(self) -> float:
        """The sum of the last batch's losses. Waits for the device."""
        return float(self.ops.to_host(self.losses).sum(dtype=np.float64))
