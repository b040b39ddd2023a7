"""Stochastic gradient descent with momentum, as `torch.optim.SGD` has it."""

from mpitrain.inner.base import Optimizer
from mpitrain.ops import Array
from mpitrain.ops.elementwise import elementwise, prange


@elementwise
def _sgd(x: Array, grad: Array, m: Array, knobs: Array, momentum: float, decay: float) -> None:
    rate = knobs[0]
    scale = knobs[3]
    for i in prange(x.size):
        m[i] = momentum * m[i] + scale * grad[i] + decay * x[i]
        x[i] -= rate * m[i]


class SGD(Optimizer):
    def _apply(self) -> None:
        for role, span in self.parameters.spans.items():
            _sgd(*self._arrays(span), self.knobs, self.config.momentum, self._decay(role))
