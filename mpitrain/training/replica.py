"""A learner joined to the other ranks' learners by the job's outer rule."""

import math

from mpitrain import ops
from mpitrain.comm import nccl
from mpitrain.comm.islands import island_of
from mpitrain.comm.reducer import Reducer, Traffic
from mpitrain.comm.world import World
from mpitrain.errors import InputError
from mpitrain.ops import Array
from mpitrain.outer import OuterConfig, merge
from mpitrain.outer.rounds import Rounds
from mpitrain.outer.stored import Stored, Within, fill, fill_flight
from mpitrain.training.learner import Learner


class Replica:
    def __init__(self, learner: Learner, outer: OuterConfig, world: World) -> None:
        self.learner, self.outer, self.world, self.traffic = learner, outer, world, Traffic()
        self.steps = 0
        model = learner.model
        self.island = island = island_of(world, outer.island)
        self._speeds = _speeds(outer, world, island)
        self._averagers: dict[str, Reducer | nccl.NcclReducer] = {}
        self.rounds: Rounds | None = None
        if island.size > 1 and nccl.suits(model.grads, island):
            self._averagers["island"] = nccl.NcclReducer(model.grads, island)
        elif island.size > 1:
            self._averagers["island"] = Reducer(model.grads, island, what="the island's gradients")
        if outer.has_rounds:
            self.rounds = Rounds(
                model.params,
                buffers=model.buffers,
                world=world,
                island=island,
                traffic=self.traffic,
                config=outer,
            )
        else:  # a user's own model need not start alike on every rank
            for array in (model.params, model.buffers):
                merge.copy_first_rank(array, world)
        model.parameters.refresh_weights()
        if not outer.has_rounds and island.size < world.size:
            self._averagers["sync"] = Reducer(
                model.grads,
                world,
                wire=outer.build_wire(),
                island=island,
                traffic=self.traffic,
                what="the gradients' all-reduce",
            )

    def step(self) -> float:
        """Take the next step, unless this rank is slow and skips it. Returns its learning rate."""
        job, speed = self.learner.job, self._speeds[self.world.rank]
        if _taken(self.steps + 1, speed) > _taken(self.steps, speed):
            rate = self.learner.step(self.steps, list(self._averagers.values()), self.rounds)
        else:
            rate = job.inner.rate(self.steps, job.train.steps)
            if self.rounds:
                self.learner.step_rounds(self.rounds, rate)
        self.steps += 1
        return rate

    def steps_taken(self, start: int, stop: int) -> int:
        """By all ranks together, from one count of `steps` to another."""
        return sum(_taken(stop, speed) - _taken(start, speed) for speed in self._speeds)

    def state(self) -> dict[str, Array]:
        """The live arrays that, with `steps`, decide the rest of the run."""
        outer = self.rounds.state() if self.rounds else {}
        outer |= {f"flight.{name}": array for name, array in self._sync_state().items()}
        if self.outer.speeds:
            outer["loss"] = self.learner.loss  # which a skipped step reports again
        return self.learner.state() | {f"outer.{name}": array for name, array in outer.items()}

    def continues(self, before: OuterConfig, ranks: int) -> bool:
        """Whether each rank can carry on from its own state, saved under `before` by `ranks`."""
        layouts = [(outer.island, outer.label("wire")) for outer in (before, self.outer)]
        alike = ranks == self.world.size and layouts[0] == layouts[1]
        return alike and self.outer.keeps_rounds_of(before)

    def load(self, stored: Stored, steps: int, before: OuterConfig, merged: bool) -> None:
        """Carry on from what `state` was after `steps`, under the table `before`.

        `stored` is this rank's own where it `continues`, and else `merged`: the old ranks' mean.
        Another rule or timing begins new rounds from that model. Only reading may communicate.
        """
        fill(self.learner.state(), stored)
        self.steps = steps
        outer = Within(stored, "outer")
        if "loss" in outer:
            fill({"loss": self.learner.loss}, outer)
        if self.outer.keeps_rounds_of(before):
            fill_flight(self._sync_state(), Within(outer, "flight"), merged)
            if self.rounds:
                self.rounds.load(outer, steps, merged)
        elif self.rounds:
            self.rounds.steps = steps
            self.rounds.rebase()
            if before.label("kind") == self.outer.label("kind"):
                self.rounds.load_momentum(outer, before.fragments or 1)
        self.learner.model.parameters.refresh_weights()

    def diagnostics(self) -> dict[str, Array]:
        return self.rounds.diagnostics() if self.rounds else {}

    def finish(self) -> None:
        """Leave every rank with the same model."""
        if self.rounds:
            self.rounds.finish()
        else:
            ops.change_on_host(self.learner.model.buffers, self.world.average)

    def close(self) -> None:
        for part in filter(None, (self.rounds, *self._averagers.values())):
            part.close()
        self.island.free()

    def _sync_state(self) -> dict[str, Array]:
        sync = self._averagers.get("sync")
        state = sync.state() if isinstance(sync, Reducer) else {}
        return {name: array for name, array in state.items() if "residual" in name}


def _taken(steps: int, speed: float) -> int:
    return math.ceil(steps * speed)


def _speeds(outer: OuterConfig, world: World, island: World) -> list[float]:
    """Each rank's share of the steps. An island goes at its slowest rank's."""
    if not isinstance(outer.speeds, list):
        return [1.0] * world.size
    with world.together():
        if len(outer.speeds) != world.size:
            raise InputError(
                f"outer.speeds must have a share for each of the {world.size} ranks, not "
                f'{len(outer.speeds)}; "auto" measures them'
            )
    return world.gather(min(island.gather(outer.speeds[world.rank])))
