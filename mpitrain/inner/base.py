"""What all inner optimizers do: follow the schedule and clip."""

import math
from abc import ABC, abstractmethod
from itertools import takewhile
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from mpitrain.errors import InputError
from mpitrain.models.parameters import Parameters
from mpitrain.ops import Array
from mpitrain.ops.elementwise import elementwise, prange
from mpitrain.util.parts import InPlace, Keys, Part

if TYPE_CHECKING:
    from mpitrain.inner.config import InnerConfig


@elementwise
def _clipping_scale(knobs: Array, squares: Array, limit: float) -> None:
    for i in prange(squares.size):
        knobs[3] = min(1, limit / (math.sqrt(squares[i]) + 1e-6))


class Optimizer(Part, ABC):
    """An inner optimizer. Its `apply` changes the flat parameters `x`, given the clipped `grad`.

    `rate` is this step's learning rate, and `step` its number from zero. All that is remembered
    must be arrays in the dictionary `state`, which comes with a `momentum` of zeros.
    """

    defaults = Keys(lr=0.006, weight_decay=0.1)
    width_power: ClassVar[float] = 0.0
    """For a transformer wider than 64, the default rate falls with this power of the width."""
    outer_lr_growth: ClassVar[float] = 0.0
    """The default of `outer.lr_growth` in a job that uses this optimizer."""
    uses_only_ops: ClassVar[bool] = False
    """Whether a GPU may record one `update` and replay it. Then `apply` must read the rate and the
    gradient's scale from `knobs`. A subclass that brings code must say so again."""
    x, grad = InPlace(), InPlace()

    def __init_subclass__(cls) -> None:
        newer = takewhile(lambda each: "uses_only_ops" not in vars(each), cls.mro())
        if any(callable(value) for each in newer for value in vars(each).values()):
            cls.uses_only_ops = False

    def __init__(self, config: "InnerConfig", parameters: Parameters) -> None:
        self.config, self.ops, self.xp = config, parameters.ops, parameters.ops.xp
        self.parameters, self.x, self.grad = parameters, parameters.values, parameters.grads
        self.step, self.rate = 0, 0.0
        # The rate, Adam's two bias corrections and the gradient's scale. They are on the device
        # so that a recorded update can be replayed.
        self.knobs = self.ops.zeros(4)
        self.squares = self.ops.zeros(1)  # the last gradient's squared norm, before clipping
        self.state: dict[str, Array] = {"momentum": self.ops.zeros(parameters.size)}
        self._start: dict[str, Array] = {}

    @abstractmethod
    def apply(self) -> None:
        """Take one step. The gradient may be overwritten."""

    def prepare(self, step: int, rate: float) -> None:
        """Call before `update`, with what changes from step to step."""
        self.step, self.rate = step, rate
        corrections = [1 / (1 - beta ** (step + 1)) for beta in self.config.betas]
        self.ops.upload(np.array([rate, *corrections, 1], np.float32), self.knobs)

    def update(self) -> None:
        """Clip the gradient and take a step. The gradient is spent afterwards."""
        self.ops.sum_squares(self.grad, self.squares)
        if self.config.clip:
            _clipping_scale(self.knobs, self.squares, self.config.clip)
            if not self.uses_only_ops:
                self.grad *= self.knobs[3:]
                self.knobs[3:].fill(1)
        self.apply()

    def remember_start(self) -> None:
        """Note how the state starts, for `reset`."""
        for name, array in self.state.items():
            if not isinstance(array, self.xp.ndarray):
                raise InputError(
                    f"{type(self).__name__}.state[{name!r}] must be an array of self.xp, "
                    f"not a {type(array).__name__}"
                )
            self._start[name] = array.copy() if not self.uses_only_ops and array.any() else 0

    def reset(self) -> None:
        """Forget every step."""
        for name, array in self.state.items():
            if name not in self._start or not isinstance(array, self.xp.ndarray):
                raise InputError(
                    f"{type(self).__name__}.state[{name!r}] must be an array from __init__ on, "
                    "so that checkpoints can restore it"
                )
            array[...] = self._start[name]

    def _arrays(self, span: slice) -> tuple[Array, Array | None, Array, Array]:
        """Part of the values, of any copy that products read, of the gradient and the momentum."""
        weights = self.parameters.weights[span] if self.parameters.has_copy else None
        return self.x[span], weights, self.grad[span], self.state["momentum"][span]

    def _decay(self, role: str) -> float:
        return 0.0 if role == "vector" else self.config.weight_decay
