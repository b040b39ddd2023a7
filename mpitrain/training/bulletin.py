"""What the ranks tell each other besides parameters: losses, timings, and when to save.

It is posted at a round's end and read at a later one, so it travels behind the compute like the
round's own reduction, and every rank reads it at the same step.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpitrain.comm.reducer import Reducer, Traffic
from mpitrain.errors import not_finite, shared
from mpitrain.training.replica import Replica

# Short rounds share a bulletin, so that it covers at least this many steps.
FEWEST_STEPS = 12
# The ranks' spread is estimated from this many evenly spaced parameters.
SAMPLED = 64

Record = dict[str, Any]


@contextmanager
def uncharged(traffic: Traffic) -> Iterator[None]:
    """Around waiting that is no part of the steps and rounds, and is timed apart from them."""
    waited = traffic.wait_seconds
    yield
    traffic.wait_seconds = waited


class Bulletin:
    """Gives `publish` a record of each step, in order, once all ranks' figures for it are in."""

    def __init__(
        self,
        replica: Replica,
        period: int,
        clock: Callable[[], float],
        publish: Callable[[list[Record]], None],
    ) -> None:
        self._replica, self._clock, self._publish = replica, clock, publish
        self._ops, self._world = replica.learner.ops, replica.world
        self._interval = period * math.ceil(FEWEST_STEPS / period)
        params = replica.learner.model.params
        self._sampled = params[:: params.size // SAMPLED | 1][:SAMPLED]
        self._diagnostics = list(replica.diagnostics())
        lengths = {
            "checkpoint": 1,
            "timings": 3 * self._world.size,
            "losses": min(self._interval, replica.learner.job.train.steps),
            "sample": len(self._sampled),
            "squares": len(self._sampled),
        } | dict.fromkeys(self._diagnostics, 1)
        ends = np.cumsum(list(lengths.values())).tolist()
        self._at = {
            k: slice(end - n, end) for (k, n), end in zip(lengths.items(), ends, strict=True)
        }
        self._board = self._ops.zeros(ends[-1], np.float64)
        self._losses = self._board[self._at["losses"]]
        self._reducer = Reducer(
            self._board, self._world, traffic=replica.traffic, what="the other ranks' losses"
        )
        self._unposted: list[Record] = []
        self._posted: list[Record] = []
        self._totals = self._running_totals()
        # Set on all ranks at the same step, when any of them has asked. The caller clears it.
        self.checkpoint_wanted = False

    def note_step(self, rate: float, wants_checkpoint: bool = False) -> None:
        """Call after each step."""
        step, slot = self._replica.steps, len(self._unposted)
        self._losses[slot : slot + 1] = self._replica.learner.loss
        self._unposted.append({"step": step, "seconds": round(self._clock(), 4), "lr": rate})
        if step % self._interval == 0:
            self._read()
            self._post(wants_checkpoint)

    def flush(self, extra: Record | None = None) -> None:
        """Wait until every step so far is published. `extra` joins the last step's record."""
        if extra:
            (self._unposted or self._posted)[-1].update(extra)
        with uncharged(self._replica.traffic):
            self._read()
        if self._unposted:
            self._post(wants_checkpoint=False)
        with uncharged(self._replica.traffic):
            self._read()

    def close(self) -> None:
        self._reducer.close()

    def _running_totals(self) -> np.ndarray:
        traffic = self._replica.traffic
        return np.array(
            [self._clock() - traffic.wait_seconds, traffic.transfer_seconds, traffic.wait_seconds]
        )

    def _post(self, wants_checkpoint: bool) -> None:
        board, at, totals = self._board, self._at, self._running_totals()
        # Summing arrays that are zero but for each rank's own entries gathers them.
        timings = np.zeros((self._world.size, 3))
        timings[self._world.rank] = (totals - self._totals) * self._world.size
        from_host = np.concatenate([[wants_checkpoint], timings.ravel()])
        self._ops.upload(from_host, board[: len(from_host)])
        board[at["sample"]] = self._sampled
        board[at["squares"]] = board[at["sample"]] ** 2
        for name, value in self._replica.diagnostics().items():
            board[at[name]] = value
        self._reducer.start(board)
        self._posted, self._unposted, self._totals = self._unposted, [], totals

    def _read(self) -> None:
        records, self._posted = self._posted, []
        if not records:
            return
        # It travels beside the round's transfer, whose time would otherwise count twice.
        transferring = self._replica.traffic.transfer_seconds
        board = self._reducer.wait_on_host()
        self._replica.traffic.transfer_seconds = transferring
        mean = {name: board[span] for name, span in self._at.items()}
        for n, (record, loss) in enumerate(zip(records, mean["losses"].tolist(), strict=False)):
            if not math.isfinite(loss):
                self._publish(records[:n])
                raise shared(not_finite(f"the loss at step {record['step']}"))
            record["loss"] = round(loss, 6)
        with np.errstate(all="ignore"):
            spread = np.sqrt(np.maximum(mean["squares"] - mean["sample"] ** 2, 0).mean())
        measures = {"spread": spread} | {name: mean[name][0] for name in self._diagnostics}
        records[-1] |= {k: float(f"{v:.4g}") for k, v in measures.items() if math.isfinite(v)}
        timings = mean["timings"].reshape(-1, 3).T.round(5).tolist()
        records[-1] |= dict(zip(("compute", "transfer", "wait"), timings, strict=True))
        self._publish(records)
        self.checkpoint_wanted |= bool(mean["checkpoint"][0])
