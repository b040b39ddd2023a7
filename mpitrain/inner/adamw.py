"""AdamW (Loshchilov and Hutter, 2019)."""

import math
from typing import TYPE_CHECKING

from mpitrain.inner.base import Optimizer
from mpitrain.models.parameters import Parameters
from mpitrain.ops import Array
from mpitrain.ops.elementwise import elementwise, prange

if TYPE_CHECKING:
    from mpitrain.inner.config import InnerConfig


@elementwise
def _adamw(
    x: Array,
    weights: Array | None,
    grad: Array,
    m: Array,
    v: Array,
    knobs: Array,
    m_rate: float,
    v_rate: float,
    decay: float,
    epsilon: float,
) -> None:
    rate = knobs[0]
    m_correction = knobs[1]
    v_correction = knobs[2]
    scale = knobs[3]
    for i in prange(x.size):
        g = scale * grad[i]
        m[i] += m_rate * (g - m[i])
        v[i] += v_rate * (g * g - v[i])
        step = m[i] * m_correction / (math.sqrt(v[i] * v_correction) + epsilon)
        x[i] -= rate * (step + decay * x[i])
        if weights is not None:
            weights[i] = x[i]


class AdamW(Optimizer):
    """Decays matrices and tables, but not gains and biases."""

    width_power = 1.0  # as in μP (Yang et al., 2022)
    uses_only_ops = True
    roles: tuple[str, ...] = ("hidden", "table", "vector")

    def __init__(self, config: "InnerConfig", parameters: Parameters) -> None:
        super().__init__(config, parameters)
        self._first = parameters.spans[self.roles[0]].start
        self.state["variance"] = self.ops.zeros(parameters.size - self._first)

    def apply(self) -> None:
        rates, eps = [1 - beta for beta in self.config.betas], self.config.eps
        for role in self.roles:
            span = self.parameters.spans[role]
            variance = self.state["variance"][span.start - self._first : span.stop - self._first]
            _adamw(*self._arrays(span), variance, self.knobs, *rates, self._decay(role), eps)
