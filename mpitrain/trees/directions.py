"""The table of directions that serves every tree of an ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpitrain.trees.columns import Column
from mpitrain.trees.nodes import BINS
from mpitrain.trees.splits import ENTRY, FREE, UNDECIDED

PRESET = -1


@dataclass
class DirectionTable:
    """For each column: its entry, and the rows and the round that decided it."""

    entries: np.ndarray
    support: np.ndarray
    decided_in: np.ndarray
    round: int = 0

    @classmethod
    def starting(cls, columns: Sequence[Column], states: Sequence[int]) -> "DirectionTable":
        entries = np.zeros(len(columns), ENTRY)
        entries["state"] = states
        entries["ordered"] = [column.ordered for column in columns]
        entries["order"] = np.arange(1, BINS)
        return cls(entries, np.zeros(len(columns), np.int64), np.full(len(columns), PRESET))

    @property
    def states(self) -> np.ndarray:
        return self.entries["state"]

    @property
    def directions(self) -> np.ndarray:
        return np.where(self.states == FREE, 0, self.states).astype(np.int64)

    def fix(self, column: int, direction: int, rows: int, order: np.ndarray | None) -> None:
        """Make a column's one and only entry. A category gets its order with it."""
        assert self.states[column] == UNDECIDED
        self.states[column] = direction
        self.support[column], self.decided_in[column] = rows, self.round
        if order is not None:
            self.entries["ordered"][column] = True
            self.entries["order"][column, : len(order)] = order

    def keep_rounds(self, rounds: int) -> None:
        """Forget what was decided only by trees that early stopping has dropped."""
        dropped = self.decided_in >= rounds
        self.states[dropped], self.support[dropped], self.decided_in[dropped] = UNDECIDED, 0, PRESET
