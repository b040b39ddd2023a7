"""Averages an array over the ranks while they go on computing."""

import itertools
import time
from dataclasses import dataclass

import numpy as np

from mpitrain import ops
from mpitrain.comm.formats import WireName
from mpitrain.comm.progress import NAP_SECONDS, Steps, Transfer, until_complete
from mpitrain.comm.route import Route
from mpitrain.comm.wire import CodedWire, ExactWire, Wire
from mpitrain.comm.world import World
from mpitrain.ops import Array
from mpitrain.ops.elementwise import difference, divide

# A library takes a collective only one stage further with each call. With one call a poll, a small
# transfer on a fast link took 10 ms under MPICH; with several it takes 3.
TRIES_A_POLL = 6


@dataclass
class Traffic:
    """What one rank's reductions have cost so far. Several reducers may add to one."""

    # Compute stood still for this long because a transfer had not arrived.
    wait_seconds: float = 0.0
    transfer_seconds: float = 0.0
    bytes_sent: int = 0


class Reducer:
    """`start`, compute, `wait`. Making one is collective.

    `home` is this rank's island, whose ranks must all pass equal values.
    """

    def __init__(
        self,
        like: Array,
        world: World,
        *,
        wire: WireName = "float32",
        feedback: bool = True,
        home: World | None = None,
        traffic: Traffic | None = None,
        with_scalar: bool = False,
        what: str = "an all-reduce",
    ) -> None:
        self.ops, self.traffic, self._what = ops.of(like), traffic or Traffic(), what
        self._route = route = Route(world, home)
        self.islands = route.lane.size
        # With nobody to send to there is nothing to gain by rounding.
        exact = wire == "float32" or self.islands == 1
        self._wire: Wire = (
            ExactWire(like, route) if exact else CodedWire(like, route, wire, feedback)
        )
        self.residual = self._wire.residual
        self.bytes_per_transfer = route.bytes_sent(self._wire.payload.host.nbytes)
        # One number that travels exactly, whatever the wire. After `wait`, its mean.
        self.scalar = self.ops.zeros(1, like.dtype)
        self._mirrors = [self._wire.payload]
        self._scalar_starts = []
        if with_scalar:
            self._mirrors.append(self.ops.mirror(self.scalar))
            self._scalar_starts.append(route.summing(self._mirrors[-1].host))
        self._transfer: Transfer | None = None
        # The CPU time of all polls so far, on whichever thread: MPI's copies and the owner's sums.
        self.poll_seconds = 0.0

    def start(self, array: Array, minus: Array | None = None, scalar: Array | None = None) -> None:
        """Start averaging a snapshot of `array − minus`."""
        self._begin(array, minus, scalar).continue_in_background()

    def wait(self) -> Array:
        """The mean of the last array started, which stays valid until the next is."""
        if transfer := self._transfer:
            # A GPU with steps still queued is not waiting yet.
            while not self.ops.is_idle() and not transfer.advance():
                time.sleep(NAP_SECONDS)
            since = time.perf_counter()
            transfer.wait()
            if self.islands > 1:
                self.traffic.wait_seconds += time.perf_counter() - since
                self.traffic.transfer_seconds += transfer.seconds
            self._transfer = None
            for mirror in self._mirrors:
                mirror.join()
            self._wire.unpack()
        return self._wire.values

    def wait_on_host(self) -> np.ndarray:
        """`wait` for an exact wire, giving the host's copy so that a GPU need not be drained."""
        return self._wire.payload.host.reshape(-1)[: self.wait().size]

    def arrived(self) -> bool:
        """Whether `wait` would return at once. No result may depend on this."""
        return self._transfer is None or self._transfer.done

    def mean(self, array: Array) -> Array:
        """`start` and `wait` at once."""
        self._begin(array, None, None)
        return self.wait()

    def state(self) -> dict[str, Array]:
        """Live arrays to save or overwrite. A transfer in flight is finished, but not applied."""
        self.wait()
        return self._wire.state() | {"scalar": self.scalar}

    def close(self) -> None:
        self.wait()
        self._route.free()

    def _begin(self, array: Array, minus: Array | None, scalar: Array | None) -> Transfer:
        self.wait()
        if minus is None:
            divide(self._wire.values, array, self._wire.divisor)
        else:
            difference(self._wire.values, array, minus, self._wire.divisor)
        if scalar is not None:
            divide(self.scalar, scalar, self.islands)
        self._wire.pack()
        for mirror in self._mirrors:
            mirror.fetch()
        self.traffic.bytes_sent += self.bytes_per_transfer
        self._transfer = Transfer(self._what, self._polls(self._travel()))
        return self._transfer

    def _polls(self, steps: Steps) -> Steps:
        while True:
            since = time.thread_time()
            tries = len(list(itertools.islice(steps, TRIES_A_POLL)))
            self.poll_seconds += time.thread_time() - since
            if tries < TRIES_A_POLL:
                return
            yield

    def _travel(self) -> Steps:
        while not all(mirror.fetched() for mirror in self._mirrors):
            yield
        scalars = [start() for start in self._scalar_starts]
        yield from self._wire.travel()
        yield from until_complete(scalars)
        for mirror in self._mirrors:
            mirror.push()
