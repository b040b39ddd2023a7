"""Fits the period, the delay and the wire to the link."""

import math
import statistics
import time
from typing import Any, NamedTuple

from mpitrain.comm.formats import BITS, WireName, block_bytes
from mpitrain.comm.islands import island_of
from mpitrain.comm.reducer import Reducer
from mpitrain.comm.world import World
from mpitrain.cost_model import delay_that_hides
from mpitrain.learner import Learner
from mpitrain.outer import OuterConfig
from mpitrain.outer.config import BLOCKING, USUAL_PERIOD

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
# A transfer that takes this long is not timed again.
LONG_PROBE_SECONDS = 2.0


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
        if plans and min(plans, key=_staleness).staleness < plans[-1].staleness / 1.5:
            break  # a wider wire would be slower still
        transfer, work = _time_transfer(learner, wire, world, home)
        plans.append(plan_for(outer.kind, wire, step, transfer, work))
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


def plan_for(kind: str, wire: WireName, step: float, transfer: float, work: float) -> Plan:
    """The shortest rounds that cost no waiting, and no more than `OVERHEAD` of the time."""
    if kind in BLOCKING:
        return Plan(wire, transfer, max(1, math.ceil((transfer + work) / (OVERHEAD * step))), 0)
    delay = delay_that_hides(step, transfer)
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
    began, enough = time.perf_counter(), False
    while not enough:
        before, start = reducer.traffic.transfer_seconds, time.thread_time()
        reducer.start(params)
        learner.ops.synchronize()
        work = time.thread_time() - start
        while not reducer.arrived():
            _step(learner)
        reducer.wait()
        own = (reducer.traffic.transfer_seconds - before, work, time.perf_counter() - began)
        # This also starts the next transfer on all ranks at once, so the longest is the link's.
        transfer, work, elapsed = map(max, zip(*world.gather(own), strict=True))
        transfers.append(transfer)
        works.append(2 * work)  # landing costs about as much as sending
        enough = elapsed > (PROBE_SECONDS if len(transfers) >= 3 else LONG_PROBE_SECONDS)
    reducer.close()
    return statistics.median(transfers[len(transfers) // 3 :]), statistics.median(works)


class Adviser:
    """Watches a run's timings, and says once if its period is too short to hide the link."""

    STEPS_WATCHED = 48
    TOLERATED_SHARE = 0.05

    def __init__(self, outer: OuterConfig) -> None:
        self._outer = outer
        self._active = outer.kind not in BLOCKING
        self._steps, self._compute, self._wait = 0, 0.0, 0.0
        self._earlier_ratio = 0.0

    def consider(self, records: list[dict[str, Any]]) -> str | None:
        if not (self._active and "wait" in records[-1]):
            return None
        last = records[-1]
        # The slowest rank waits for nothing but the link; the others wait for it too.
        slowest = last["wait"].index(min(last["wait"]))
        self._steps += len(records)
        self._compute += last["compute"][slowest]
        self._wait += last["wait"][slowest]
        if self._steps < max(self.STEPS_WATCHED, 2 * self._outer.steps) or self._compute <= 0:
            return None
        ratio, self._steps, self._compute, self._wait = self._wait / self._compute, 0, 0.0, 0.0
        earlier, self._earlier_ratio = self._earlier_ratio, ratio
        # One bad stretch may be a hiccup, or the opening of the connections.
        if min(earlier, ratio) < self.TOLERATED_SHARE:
            return None
        self._active = False
        return _advice(self._outer, ratio)


def _advice(outer: OuterConfig, ratio: float) -> str:
    """`ratio` is waiting over computing."""
    transfer = outer.lands_after + ratio * outer.steps  # in steps
    needed = delay_that_hides(1, transfer)
    keys = [f"outer.period = {needed}"] if needed > outer.steps else []
    if outer.lands_after < outer.steps or "delay" in outer.model_fields_set:
        keys.append(f"outer.delay = {needed}")
    advice = f"{' with '.join(keys)} would"
    if outer.wire != "int2":
        narrow = delay_that_hides(1, transfer * block_bytes("int2") / block_bytes(outer.wire))
        advice += ', or outer.wire = "int2"'
        if narrow > outer.lands_after:
            advice += f" with about {narrow} steps"
    return (
        f"{ratio / (1 + ratio):.0%} of the time is spent waiting: a delay of "
        f"{outer.lands_after} steps does not hide this link; {advice}"
    )
