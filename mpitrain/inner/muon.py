"""Muon (Jordan et al., 2024): orthogonalised momentum for hidden matrices, AdamW for the rest."""

import math
from typing import TYPE_CHECKING

import numpy as np

from mpitrain.inner.adamw import AdamW
from mpitrain.models.parameters import Parameters
from mpitrain.ops import Array, Ops
from mpitrain.ops.elementwise import elementwise, prange
from mpitrain.util.parts import Keys

if TYPE_CHECKING:
    from mpitrain.inner.config import InnerConfig

# Each Newton-Schulz step is X ← (A + B G + C G²) X, where G = X Xᵀ.
A, B, C = 3.4445, -4.7750, 2.0315
STEPS = 5
# The root mean square of an AdamW step, so that the two can share a rate.
STEP_SIZE = 0.2


@elementwise
def _nesterov(grad: Array, m: Array, knobs: Array, momentum: float) -> None:
    scale = knobs[3]
    for i in prange(grad.size):
        g = scale * grad[i]
        m[i] = momentum * m[i] + g
        grad[i] = g + momentum * m[i]


@elementwise
def _descend(
    x: Array, weights: Array | None, direction: Array, knobs: Array, size: float, decay: float
) -> None:
    rate = knobs[0]
    for i in prange(x.size):
        x[i] -= rate * (size * direction[i] + decay * x[i])
        if weights is not None:
            weights[i] = x[i]


class Orthogonalizer:
    """Newton-Schulz iteration on stacks of matrices, in scratch memory that they all share."""

    def __init__(self, ops: Ops, shapes: list[tuple[int, int, int]]) -> None:
        self.ops = ops
        self._wide = ops.activations(2, _largest([math.prod(shape) for shape in shapes]))
        self._square = ops.activations(4, _largest([n * min(r, c) ** 2 for n, r, c in shapes]))

    def __call__(self, stack: Array) -> None:
        """Replace each float32 matrix with a nearly orthogonal one."""
        count, rows, columns = stack.shape
        side, tall = min(rows, columns), rows > columns
        x, spare = (flat[: stack.size].reshape(stack.shape) for flat in self._wide)
        squares = [flat[: count * side**2].reshape(count, side, side) for flat in self._square]
        # Several steps can be taken on the small G alone and applied to an oblong X at once. That
        # squares the condition number, which only float32 can bear.
        at_once = STEPS if x.dtype == np.float32 and max(rows, columns) >= 2 * side else 1
        self.ops.normalize_each(stack, x)
        for done in range(at_once, STEPS + 1, at_once):
            self.ops.symmetric_matmul(x, x, squares[0], transpose_a=tall, transpose_b=not tall)
            factor = self._factor(at_once, *squares)
            out = stack if done == STEPS else spare
            self.ops.matmul(*((x, factor) if tall else (factor, x)), out)
            x, spare = out, x

    def _factor(self, steps: int, gram: Array, factor: Array, latest: Array, spare: Array) -> Array:
        """What `steps` steps multiply X by. All these matrices are symmetric and commute.

        Every product must count on that, or none: a mixture magnifies the rounding.
        """
        self._polynomial(gram, factor)
        previous = factor
        for _ in range(steps - 1):
            self.ops.symmetric_matmul(previous, gram, spare)
            self.ops.symmetric_matmul(spare, previous, gram)
            self._polynomial(gram, latest)
            self.ops.symmetric_matmul(latest, factor, spare)
            previous, factor, spare = latest, spare, factor
        return factor

    def _polynomial(self, gram: Array, out: Array) -> None:
        self.ops.symmetric_matmul(gram, gram, out, alpha=C)
        self.ops.polynomial_step(out, gram, A, B)


def _largest(sizes: list[int]) -> int:
    """Rounded up, so that each row of a scratch array is aligned."""
    return -(-max(sizes, default=0) // 64) * 64


class Muon(AdamW):
    """Its steps are scaled to the size of AdamW's, so that the two share a rate."""

    defaults = Keys(lr=0.012)
    width_power = 0.5  # which keeps a step's largest singular value the same
    outer_lr_growth = 0.33  # under AdamW, many islands lose by a longer outer step
    uses_only_ops = True
    roles = ("table", "vector")

    def __init__(self, config: "InnerConfig", parameters: Parameters) -> None:
        super().__init__(config, parameters)
        self._orthogonalize = Orthogonalizer(self.ops, [shape for _, shape in parameters.stacks])

    def apply(self) -> None:
        super().apply()
        for span, shape in self.parameters.stacks:
            x, weights, direction, momentum = self._arrays(span)
            _nesterov(direction, momentum, self.knobs, self.config.momentum)
            self._orthogonalize(direction.reshape(shape))
            size = STEP_SIZE * math.sqrt(max(shape[1:]))
            _descend(x, weights, direction, self.knobs, size, self.config.weight_decay)
