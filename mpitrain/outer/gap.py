"""What the two CO2 rules share: the staleness gap, and a watch on the clipping."""

import math

from mpitrain.ops import Array
from mpitrain.ops.elementwise import elementwise, prange
from mpitrain.outer.base import Rule


@elementwise
def staleness_gap(gap: Array, moved_squares: Array, step_squares: Array, period: float) -> None:
    """Λ = 1 + distance moved / reach, where the reach is `period` times a round's first step."""
    for i in prange(gap.size):
        reach = period * math.sqrt(step_squares[i])
        gap[i] = 1 + math.sqrt(moved_squares[i]) / reach if reach > 0 else 1


def clipped_share(rule: Rule, momentum: Array, sample: int = 65_536) -> Array:
    """Estimated from evenly spaced coordinates, so that it costs nothing on a large model."""
    # An odd stride does not fall on the same few columns of every matrix.
    spaced = momentum[:: momentum.size // sample | 1]
    return (abs(spaced) > rule.config.limit).mean().reshape(1)
