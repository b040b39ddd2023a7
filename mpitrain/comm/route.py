"""Who talks to whom in a reduction."""

import functools
import math
from collections.abc import Callable

import numpy as np

from mpitrain.comm.library import MPI
from mpitrain.comm.progress import Steps, until_complete
from mpitrain.comm.world import CHUNK_BYTES, World


class Route:
    """The ranks of an island hold equal values. So each sends only its share, along a *lane* of
    one rank from every island, and they pool the results at *home*. A lone rank is an island too.
    """

    def __init__(self, world: World, home: World | None = None) -> None:
        self.home = home or World(MPI.COMM_SELF)
        # Communicators of its own: the progress thread starts collectives at unforeseen times.
        self.lane = world.split(self.home.rank)
        self.home = self.home.split(0)
        self.ranks = world.size
        self._persistent: list[MPI.Prequest] = []

    def cut(self, payload: np.ndarray, fewest: int = 1) -> list[np.ndarray]:
        """Views that cover `payload`, each shaped [home's ranks, lane's ranks, its rows, ...]."""
        count = max(fewest, math.ceil(payload.nbytes / CHUNK_BYTES))
        rows = math.ceil(len(payload) / (count * self.ranks)) * self.ranks
        shape = (self.home.size, self.lane.size, -1, *payload.shape[1:])
        return [payload[at : at + rows].reshape(shape) for at in range(0, len(payload), rows)]

    def summing(
        self, buffer: np.ndarray, source: np.ndarray | None = None
    ) -> Callable[[], MPI.Request]:
        """A function that starts summing along the lane into `buffer`: `source`, or in place."""
        buffers = (MPI.IN_PLACE if source is None else source, buffer)
        try:
            request = self.lane.comm.Allreduce_init(*buffers)
        except NotImplementedError:
            return functools.partial(self.lane.comm.Iallreduce, *buffers)
        self._persistent.append(request)

        def start() -> MPI.Request:
            request.Start()
            return request

        return start

    def pool(self, chunks: list[np.ndarray]) -> Steps:
        """Fill in the shares that the other ranks of this island received."""
        if self.home.size > 1:
            gather = self.home.comm.Iallgather
            yield from until_complete([gather(MPI.IN_PLACE, chunk) for chunk in chunks])

    def bytes_sent(self, payload_bytes: int) -> int:
        """What one rank sends to other islands: each shard to its owner, and its own shard back."""
        return 2 * (self.lane.size - 1) * payload_bytes // self.ranks

    def free(self) -> None:
        for request in self._persistent:
            request.Free()
        self.lane.free()
        self.home.free()
