"""How values cross the link: as they are, summed by MPI, or coded and summed by shards' owners."""

import itertools
from abc import ABC, abstractmethod
from collections import deque

import numpy as np

from mpitrain import ops
from mpitrain.comm.formats import BITS, WireName, block_bytes
from mpitrain.comm.library import MPI
from mpitrain.comm.progress import Steps, until_complete
from mpitrain.comm.route import Route
from mpitrain.ops import Array
from mpitrain.ops.base import WIRE_BLOCK, Mirror
from mpitrain.ops.elementwise import add_scaled

# Blocks that an owner averages at a time: few enough to stay in the cache.
_SLICE = 1024
# Up to here, the latency of several all-reduces would cost more than MPI's choices waste.
_IN_PLACE_BYTES = 1 << 20
# Two stages of a twelfth each, with MPI's scratch, stay below the size of one payload.
_FEWEST_STAGED = 12


class Wire(ABC):
    """Turns `values` into their mean over the islands: `pack`, `travel`, then `unpack`."""

    payload: Mirror
    # The values are to be written already divided by this.
    divisor = 1
    # What this rank's last values lost to rounding.
    residual: Array | None = None

    def __init__(self, like: Array, route: Route, dtype: np.dtype, block: int) -> None:
        self.ops, self.route = ops.of(like), route
        # Padded with zeros until every rank owns equally many whole blocks.
        padded = like.size + -like.size % (block * route.ranks)
        self.blocks = self.ops.zeros((padded // block, block), dtype)
        self.values = self.blocks.reshape(-1)[: like.size]

    def pack(self) -> None:  # noqa: B027
        """Fill the payload, on the device."""

    @abstractmethod
    def travel(self) -> Steps:
        """Replace the payload's host copy with that of the mean."""

    def unpack(self) -> None:  # noqa: B027
        """Fill the values from the payload, on the device."""

    def state(self) -> dict[str, Array]:
        return {"mean": self.values}


class ExactWire(Wire):
    """MPI's all-reduce. A large payload goes chunk by chunk through two stages, for two reasons.

    A persistent request keeps scratch memory of up to 1.5 times its buffer. And Open MPI sums in
    place along a tree, whose root sends log₂(ranks) copies where others send fewer than two.
    """

    def __init__(self, like: Array, route: Route) -> None:
        super().__init__(like, route, like.dtype, block=1)
        self.payload = self.ops.mirror(self.blocks)
        self.divisor = route.lane.size
        staged = self.payload.host.nbytes > _IN_PLACE_BYTES and route.lane.size > 1
        self._chunks = route.cut(self.payload.host, _FEWEST_STAGED if staged else 1)
        self._shares = [chunk[route.home.rank].reshape(-1) for chunk in self._chunks]
        self._stages = [_Stage(self._shares[0], route) for _ in range(2 if staged else 0)]
        self._starts = [] if staged else [route.summing(share) for share in self._shares]

    def travel(self) -> Steps:
        yield from self._through_stages() if self._stages else self._in_place()
        yield from self.route.pool(self._chunks)

    def _in_place(self) -> Steps:
        return until_complete([start() for start in self._starts])

    def _through_stages(self) -> Steps:
        under_way: deque[Steps] = deque()
        for share, stage in zip(self._shares, itertools.cycle(self._stages)):
            if len(under_way) == len(self._stages):
                yield from under_way.popleft()
            under_way.append(stage.start(share))
        yield from itertools.chain(*under_way)


class _Stage:
    """One all-reduce with buffers of its own, which sums one chunk after another."""

    def __init__(self, longest: np.ndarray, route: Route) -> None:
        self._outbox, self._inbox = np.zeros_like(longest), np.zeros_like(longest)
        self._start = route.summing(self._inbox, self._outbox)

    def start(self, share: np.ndarray) -> Steps:
        """Start at once, and return the steps that end with the sum in `share`."""
        self._outbox[: share.size] = share
        return self._collect(self._start(), share)

    def _collect(self, request: MPI.Request, share: np.ndarray) -> Steps:
        yield from until_complete([request])
        share[:] = self._inbox[: share.size]


class CodedWire(Wire):
    """Each shard goes to its owner, who averages in float32 and sends everyone the same codes.

    With `feedback`, senders and owners both add what their last coding lost.
    """

    def __init__(self, like: Array, route: Route, name: WireName, feedback: bool) -> None:
        super().__init__(like, route, np.dtype(np.float32), WIRE_BLOCK)
        self._bits, self._feedback, self._host = BITS[name], feedback, ops.host()
        self._lost = self.ops.zeros(self.blocks.shape)
        self.residual = self._lost.reshape(-1)[: like.size]
        codes = self.ops.zeros((len(self.blocks), block_bytes(name)), np.uint8)
        self.payload = self.ops.mirror(codes)
        self._chunks = route.cut(self.payload.host)
        self._inboxes = [np.empty_like(chunk[0]) for chunk in self._chunks]
        shard_rows = [chunk.shape[2] for chunk in self._chunks]
        self._owner_residual = self._host.zeros((sum(shard_rows) if feedback else 0, WIRE_BLOCK))
        self._owner_residuals = np.split(self._owner_residual, np.cumsum(shard_rows)[:-1])
        self._scratch = self._host.zeros((2, min(shard_rows[0], _SLICE), WIRE_BLOCK))

    def pack(self) -> None:
        if self._feedback:
            add_scaled(self.values, self.residual, 1)
        # The padding would otherwise carry the last mean's rounding into this one's scale.
        self.blocks.reshape(-1)[self.values.size :].fill(0)
        self.ops.encode(self._bits, self.blocks, self.payload.device, self._lost)

    def travel(self) -> Steps:
        lane, mine = self.route.lane, [chunk[self.route.home.rank] for chunk in self._chunks]
        outward = [lane.comm.Ialltoall(*pair) for pair in zip(mine, self._inboxes, strict=True)]
        back = []
        for n, request in enumerate(outward):
            yield from until_complete([request])
            self._average(self._inboxes[n], self._owner_residuals[n], mine[n][lane.rank])
            back.append(lane.comm.Iallgather(MPI.IN_PLACE, mine[n]))
        yield from until_complete(back)
        yield from self.route.pool(self._chunks)

    def _average(self, inbox: np.ndarray, residual: np.ndarray, out: np.ndarray) -> None:
        for start in range(0, len(out), _SLICE):
            rows = slice(start, start + _SLICE)
            total, one = self._scratch[:, : len(out[rows])]
            total.fill(0)
            with np.errstate(all="ignore"):  # a run that diverges says so itself
                for codes in inbox[:, rows]:
                    self._host.decode(self._bits, codes, one)
                    total += one
                total /= len(inbox)
                if self._feedback:
                    total += residual[rows]
            self._host.encode(
                self._bits, total, out[rows], residual[rows] if self._feedback else one
            )

    def unpack(self) -> None:
        self.ops.decode(self._bits, self.payload.device, self.blocks)

    def state(self) -> dict[str, Array]:
        owner = {"owner_residual": self._owner_residual.reshape(-1)} if self._feedback else {}
        return super().state() | {"residual": self.residual} | owner
