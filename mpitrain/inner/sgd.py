"""Stochastic gradient descent with momentum, as `torch.optim.SGD` has it."""

from mpitrain.inner.base import Optimizer
from mpitrain.ops import Array
from mpitrain.ops.elementwise import elementwise, prange
from mpitrain.util.parts import Keys


@elementwise
def _sgd(
    x: Array,
    weights: Array | None,
    grad: Array,
    m: Array,
    knobs: Array,
    momentum: float,
    decay: float,
) -> None:
    rate = knobs[0]
    scale = knobs[3]
    for i in prange(x.size):
        m[i] = momentum * m[i] + scale * grad[i] + decay * x[i]
        x[i] -= rate * m[i]
        if weights is not None:
            weights[i] = x[i]


class SGD(Optimizer):
    """Weight decay is added to the gradient."""

    defaults = Keys(lr=0.1, weight_decay=5e-4)
    uses_only_ops = True

    def apply(self) -> None:
        for role, span in self.parameters.spans.items():
            _sgd(*self._arrays(span), self.knobs, self.config.momentum, self._decay(role))
