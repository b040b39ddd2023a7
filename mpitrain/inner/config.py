"""The `[inner]` table, and the schedule of the learning rate."""

import math
from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from mpitrain.inner.adamw import AdamW
from mpitrain.inner.base import Optimizer
from mpitrain.inner.muon import Muon
from mpitrain.inner.sgd import SGD
from mpitrain.models.parameters import Parameters
from mpitrain.util.config import DERIVED, Decay, Fraction, NonNegative, Positive, Whole
from mpitrain.util.parts import PartsTable

OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "muon": Muon, "sgd": SGD}
# The width of the model that the default rates were tuned on.
TUNED_WIDTH = 64


class InnerConfig(PartsTable):
    _name = "inner"
    _choices = {"kind": (Optimizer, OPTIMIZERS)}  # noqa: RUF012

    kind: str | type = "muon"
    """`muon`, `adamw`, `sgd`, or your own optimizer as `file.py:Class`."""
    lr: NonNegative = DERIVED
    """The peak learning rate: `muon` 0.012, `adamw` 0.006, `sgd` 0.1; less for a wide GPT."""
    warmup: Whole = 100
    """Steps over which the rate rises from zero; by default at most half the run."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "linear"
    """How the rate falls after that. `wsd` holds it until the `cooldown`."""
    cooldown: Whole | None = None
    """The last steps of `wsd`, which fall linearly: a fifth of those after the warm-up."""
    final_share: Fraction = 0.0
    """The share of `lr` that the schedule ends at."""
    clip: Positive | Literal[False] = 1.0
    """The largest norm of the gradient; `false` for no limit."""
    weight_decay: NonNegative = DERIVED
    """For matrices and tables: 0.1, or 0.0005 for `sgd`."""
    betas: Annotated[list[Decay], Field(min_length=2, max_length=2)] = Field(default=[0.9, 0.95])
    """AdamW's two decay rates. `muon` uses AdamW for tables and vectors."""
    eps: Positive = 1e-8
    """What AdamW adds to the root of its second moment."""
    momentum: Decay = 0.9
    """For `muon` and `sgd`."""

    @pydantic.model_validator(mode="after")
    def _check_and_fill(self) -> Self:
        self._take_keys_of("kind")
        self._complete()
        return self

    def build(self, parameters: Parameters) -> Optimizer:
        optimizer: Optimizer = self._make("kind", self, parameters)
        optimizer.remember_start()
        return optimizer

    @property
    def outer_lr_growth(self) -> float:
        """Zero while a user's class waits for its file."""
        return float(self._class("kind").outer_lr_growth) if self.loaded else 0.0

    def share_at(self, width: int | None) -> float:
        """How much of the optimizer's default rate suits a model of this width."""
        if not (width and width > TUNED_WIDTH and self.loaded):
            return 1.0
        return float((TUNED_WIDTH / width) ** self._class("kind").width_power)

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of a step, counted from zero, in a run of `steps`."""
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        falling = self._falling_steps(max(0, steps - self.warmup))
        done = max(0, step - (steps - falling)) / falling if falling else 0
        shape = (1 + math.cos(math.pi * done)) / 2 if self.schedule == "cosine" else 1 - done
        return self.lr * (self.final_share + (1 - self.final_share) * shape)

    def _falling_steps(self, after_warmup: int) -> int:
        if self.schedule == "wsd":
            return min(after_warmup, after_warmup // 5 if self.cooldown is None else self.cooldown)
        return 0 if self.schedule == "constant" else after_warmup
