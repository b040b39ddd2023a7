"""Fits the period, the delay and the wire to the link."""

import math
import statistics
import time
from typing import Any, NamedTuple

from mpitrain.comm.formats import BITS, WireName, block_bytes
from mpitrain.comm.islands import island_of
from mpitrain.comm.reducer import Reducer
from mpitrain.comm.world import World
from mpitrain.learner import Learner
from mpitrain.outer import OuterConfig
from mpitrain.outer.config import BLOCKING, USUAL_PERIOD

# Room for a transfer to be slower than it was when measured.
MARGIN = 1.25
# The share of the time that a round's own work may take, or its transfer if that is not hidden.
OVERHEAD = 0.05
# Rounding costs about as much loss as a period this many times as long (docs/wires.md).
ROUNDING_COST: dict[WireName, float] = {
    "float32": 1.0,
    "bfloat16": 1.01,
    "int8": 1.02,
    "int4": 1.1,
    "int2": 1.4,
}
# Long enough to use up the burst that a shaped link lets through at full speed.
PROBE_SECONDS = 0.15


class Plan(NamedTuple):
    wire: WireName
    transfer_seconds: float
    period: int
    delay: int

    @property
    def staleness(self) -> float:
        return (self.period + self.delay) * ROUNDING_COST[self.wire]


def choose(learner: Learner, outer: OuterConfig, world: World) -> tuple[OuterConfig, str]:
    """Resolve `period = "auto"`, and say why in a line. Collective; leaves the learner reset."""
    home = island_of(world, outer.island)
    if outer.kind == "sync" or home.size == world.size:
        home.free()
        return outer.changed(period=USUAL_PERIOD), "auto: no round crosses a link"
    step = min(world.gather(_time_step(learner)))
    plans: list[Plan] = []
    for wire in [outer.wire] if outer.wire else reversed(BITS):
        if plans and min(plans, key=_staleness).staleness < _staleness(plans[-1]) / 1.5:
            break  # a wider wire would be slower still
        transfer, work = _time_transfer(learner, wire, world, home)
        plans.append(_plan(outer.kind, wire, step, transfer, work))
    home.free()
    learner.reset()
    best = min(plans, key=_staleness)
    keys: dict[str, Any] = {"period": best.period, "wire": best.wire}
    if outer.kind == "co2-carry":
        keys["delay"] = best.delay
    times = ", ".join(f"{plan.transfer_seconds * 1e3:.3g} ms as {plan.wire}" for plan in plans)
    chosen = ", ".join(f"{key} = {value}" for key, value in keys.items())
    why = f"auto: a step takes {step * 1e3:.3g} ms and a transfer {times}; so {chosen}"
    return outer.changed(**keys), why


def _staleness(plan: Plan) -> float:
    return plan.staleness


def _plan(kind: str, wire: WireName, step: float, transfer: float, work: float) -> Plan:
    if kind in BLOCKING:
        return Plan(wire, transfer, math.ceil(transfer / (OVERHEAD * step)), 0)
    delay = math.ceil(MARGIN * transfer / step)
    period = max(2, delay, math.ceil(work / (OVERHEAD * step)))
    return Plan(wire, transfer, period, delay if kind == "co2-carry" else period)


def _step(learner: Learner) -> None:
    learner.step(0)
    learner.ops.synchronize()


def _time_step(learner: Learner) -> float:
    _step(learner)
    steps, start = 0, time.perf_counter()
    while steps < 3 or time.perf_counter() < start + PROBE_SECONDS:
        _step(learner)
        steps += 1
    return (time.perf_counter() - start) / steps


def _time_transfer(
    learner: Learner, wire: WireName, world: World, home: World
) -> tuple[float, float]:
    """Seconds until a mean arrives while the ranks compute, and seconds of work at its two ends."""
    params = learner.model.params
    reducer = Reducer(params, world, wire=wire, home=home)
    reducer.mean(params)  # opens the connections
    transfers: list[float] = []
    works = []
    while len(transfers) < 3 or sum(transfers) < PROBE_SECONDS:
        before, start = reducer.traffic.transfer_seconds, time.thread_time()
        reducer.start(params)
        learner.ops.synchronize()
        work = time.thread_time() - start
        while not reducer.arrived():
            _step(learner)
        reducer.wait()
        # The first to start also waited for the others, so the last one's time is the link's.
        transfers.append(min(world.gather(reducer.traffic.transfer_seconds - before)))
        works.append(2 * work)
    reducer.close()
    later = transfers[len(transfers) // 2 :]
    return statistics.mean(later), max(world.gather(statistics.median(works)))


class Adviser:
    """Watches a run's timings, and says once if its period is too short to hide the link."""

    STEPS_WATCHED = 48
    TOLERATED_SHARE = 0.05

    def __init__(self, outer: OuterConfig) -> None:
        self._outer = outer
        self._active = outer.kind not in BLOCKING
        self._steps, self._compute, self._wait = 0, 0.0, 0.0

    def consider(self, records: list[dict[str, Any]]) -> str | None:
        if not (self._active and "wait" in records[-1]):
            return None
        outer, last = self._outer, records[-1]
        # The slowest rank waits for nothing but the link; the others wait for it too.
        slowest = last["wait"].index(min(last["wait"]))
        self._steps += len(records)
        self._compute += last["compute"][slowest]
        self._wait += last["wait"][slowest]
        if self._steps < max(self.STEPS_WATCHED, 4 * outer.steps):
            return None
        ratio, self._steps, self._compute, self._wait = self._wait / self._compute, 0, 0.0, 0.0
        if ratio < self.TOLERATED_SHARE:
            return None
        self._active = False
        needed = MARGIN * (outer.lands_after + ratio * outer.steps)
        advice = f"a period and delay of {math.ceil(needed)} would"
        if outer.wire != "int2":
            narrow = math.ceil(needed * block_bytes("int2") / block_bytes(outer.wire))
            advice += f', or about {narrow} with outer.wire = "int2"'
        return (
            f"{ratio / (1 + ratio):.0%} of the time is spent waiting: a delay of "
            f"{outer.lands_after} steps does not hide this link; {advice}"
        )
