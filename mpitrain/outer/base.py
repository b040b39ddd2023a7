"""What an outer rule is. docs/rules.md gives each one's maths."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from mpitrain import ops
from mpitrain.comm.reducer import Reducer
from mpitrain.ops import Array
from mpitrain.outer.config import OuterConfig


@dataclass
class State:
    """Everything a rule remembers. Each rule adds its arrays."""


class Rule(ABC):
    """Changes the parameters `x` in place: `send` at a round's end, `land` when the mean is due."""

    # Whether the reducer should add what a narrow wire lost to the next values sent.
    feedback: ClassVar[bool] = True
    sends_scalar: ClassVar[bool] = False

    def __init__(self, x: Array, reducer: Reducer, config: OuterConfig) -> None:
        self.x, self.reducer, self.config, self.ops = x, reducer, config, ops.of(x)
        self.state = self.initial_state()

    @abstractmethod
    def initial_state(self) -> State: ...

    def observe(self, step_of_round: int, rate: float) -> None:  # noqa: B027
        """Called after each inner step, counted from 1, before any landing."""

    @abstractmethod
    def send(self) -> None: ...

    @abstractmethod
    def land(self, mean: Array) -> None: ...

    def land_last(self, mean: Array) -> None:
        """Land what is in flight when training ends. The ranks are averaged next."""
        self.land(mean)

    def diagnostics(self) -> dict[str, Array]:
        """Measures of the last landing, as arrays of one value."""
        return {}

    def zeros(self, size: int | None = None) -> Array:
        return self.ops.zeros(self.x.size if size is None else size, self.x.dtype)

    def snapshot(self) -> Array:
        copy = self.zeros()
        copy[...] = self.x
        return copy
