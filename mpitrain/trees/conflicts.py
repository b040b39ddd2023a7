"""When nodes of one level want opposite directions for an undecided column, who wins."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

Conflict = Literal[
    "total_gain", "best_gain", "largest_node", "total_rows", "earliest", "most_nodes"
]


class Claims(NamedTuple):
    """What some nodes want of one column. They are listed from left to right."""

    wishes: np.ndarray
    gains: np.ndarray
    rows: np.ndarray


# How strong the nodes that share a wish are.
STRENGTH: dict[Conflict, Callable[[Claims], float]] = {
    "total_gain": lambda camp: camp.gains.sum(),
    "best_gain": lambda camp: camp.gains.max(),
    "largest_node": lambda camp: camp.rows.max(),
    "total_rows": lambda camp: camp.rows.sum(),
    "earliest": lambda camp: 0,  # a tie, and ties go to the earliest
    "most_nodes": lambda camp: len(camp.rows),
}


def winners(claims: Claims, rule: Conflict) -> np.ndarray:
    """Which of the nodes get their wish."""
    camps = [claims.wishes == wish for wish in dict.fromkeys(claims.wishes.tolist())]
    return max(camps, key=lambda camp: STRENGTH[rule](Claims(*(each[camp] for each in claims))))
