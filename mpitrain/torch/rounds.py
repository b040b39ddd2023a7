"""`mpitrain.Rounds` for a module: its tensors are copied in and out on the steps that use them."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from mpitrain.comm.world import World, everyone
from mpitrain.errors import InputError
from mpitrain.loops import rounds
from mpitrain.outer import OuterConfig
from mpitrain.outer.fragment import WHOLE, Turn
from mpitrain.torch import alike, start
from mpitrain.torch.flat_copy import working_on
from mpitrain.torch.flat_module import FlatModule
from mpitrain.torch.loading import LoadWatch
from mpitrain.torch.members import Named
from mpitrain.torch.shares import Shares, is_sharded, shard
from mpitrain.torch.start import Island, IslandSize
from mpitrain.util.files import require_known_version

# Format 1 has no `share` or frozen parameters, nor the buffers inside a checkpoint_wrapper.
STATE_VERSION = 2
# An island's ranks may differ by this share of how far they have moved: kernels need not repeat.
ISLAND_TOLERANCE = 0.01


class Rounds:
    """Merges the ranks' copies of `module`. Call `step` after each optimizer step, then `finish`.

    Making one is collective, and gives every rank the first one's module. The keywords are those of
    a job's `[outer]` table. `device` is where the rule keeps its arrays: beside the parameters,
    unless "cpu" is given to spare a GPU's memory. After `init(island=...)`, it merges the islands.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        device: torch.device | str | None = None,
        average_buffers: bool = True,
        world: World | None = None,
        island: IslandSize | Island | None = None,
        **outer: Any,
    ) -> None:
        self.module, self.world = module, (world := world or everyone())
        self.rank, self.size, self._finished = world.rank, world.size, False
        start.limit_threads(world)
        with world.together():
            self.island = _island(island, world)
            self._shares = shares = Shares(self.island)
            self._flat = flat = FlatModule(module, shares, device, average_buffers)
            self._members, self.device = flat.members, flat.device
        alike.require_same_modules(world, flat.members.descriptions())
        keys = outer | {"world": world, "shards": self.island.world if self.island else None}

        def begin() -> None:
            self.arrays = rounds.Rounds(flat.params.array, buffers=flat.buffers.array, **keys)

        self._on_arrays(WHOLE, begin)
        self.traffic, self.arrays.after_restart = self.arrays.traffic, self._copy_the_rest
        self._copy_the_rest()
        self._unchecked_start = self._replicated_sums() if self.island else None
        self._frozen_at_start = self._frozen_sums()
        self._loads = LoadWatch(module, self.arrays, self.weights_were_loaded)

    @property
    def steps(self) -> int:
        return self.arrays.steps

    @property
    def in_flight(self) -> bool:
        return self.arrays.in_flight

    @property
    def config(self) -> OuterConfig:
        return self.arrays.config

    @property
    def choice(self) -> str | None:
        """What `period = "auto"` chose, and why."""
        return self.arrays.choice

    def step(self, lr: float = 1.0) -> None:
        """Call after each optimizer step. Only `slowmo` uses `lr`, the optimizer's last rate."""
        # Most steps are only counted, and turning the compiler off would cost more than that.
        plain = not (torch.compiler.is_compiling() or self._loads.pending)
        if plain and self.arrays.step_if_quiet(lr):
            self._loads.note_step()
        else:
            self._step(lr)

    @torch.compiler.disable
    def _step(self, lr: float) -> None:
        arrays = self.arrays
        self._loads.report()
        turn = arrays.await_turn()
        if turn.writes and self._unchecked_start is not None:
            self._require_island_alike(self._unchecked_start)
        self._on_arrays(turn, arrays.take_turn, turn, lr)
        self._loads.note_step()

    def weights_were_loaded(self) -> None:
        """Say that the module's weights are a new start. `load_state_dict` says so by itself."""
        self._flat.refresh()
        checksum = rounds.checksum_of(alike.sums(self.module.parameters()))
        self._on_arrays(Turn(None), self.arrays.weights_were_loaded, checksum)
        self._loads.reset()
        if not self.steps:
            self._unchecked_start = self._replicated_sums() if self.island else None
            self._frozen_at_start = self._frozen_sums()

    def finish(self) -> None:
        """Land what is in flight, then give every rank the mean of all their modules."""
        if not self._finished:
            self._loads.report()
            if self._unchecked_start is not None:
                self._require_island_alike(self._unchecked_start)
            self._on_arrays(WHOLE, self.arrays.finish)
            self._copy_the_rest()
            self.close()

    def close(self) -> None:
        """Stop without merging anything more, and release MPI's resources."""
        self._loads.remove()
        self._flat.let_go()
        with working_on(self.device):
            self.arrays.close()
        self._finished = True

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, on the CPU, that `torch.load` accepts by default.

        It includes the trained parameters and the buffers, since each rank's are its own, and any
        frozen parameters that the loop has changed, such as an EMA's.
        """
        self._loads.report()
        changed = [n for n, s in self._frozen_sums().items() if s != self._frozen_at_start.get(n)]
        with working_on(self.device):
            arrays = self.arrays.state_dict().items()
            outer = {name: torch.from_numpy(a) if a.ndim else a.item() for name, a in arrays}
            tensors = {
                n: t.detach().to("cpu", copy=True) for n, t in self._tensors(changed).items()
            }
        return {
            "version": STATE_VERSION,
            "share": self._share(),
            "outer": outer,
            "tensors": tensors,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Carry on from this rank's `state_dict`, which also restores the module. Collective."""
        with self.world.together():
            live = self._tensors(frozen=saved.get("tensors", ()))
            if saved.get("version") == 1:
                saved = self._with_wrapped_buffers(saved)
            self._require_own(saved, live)
        outer = {k: v.cpu().numpy() if torch.is_tensor(v) else v for k, v in saved["outer"].items()}
        with self.world.together(), working_on(self.device):
            self.arrays.load_state_dict(outer)
            for name, tensor in live.items():
                alike.overwrite(tensor, saved["tensors"][name])
        self._unchecked_start = None
        self._loads.reset()
        self.world.require_same("the step that their states were saved at", self.steps)

    def _with_wrapped_buffers(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those that format 1 left out stay as they are."""
        members, outer = self._members, dict(saved["outer"])
        lacking = {
            name: buffer.cpu()
            for name, buffer in members.buffers.items()
            if "_checkpoint_wrapped_module." in name and name not in saved["tensors"]
        }
        if lacking.keys() & members.averaged.keys():
            stored, means = outer.get("buffer_flight.mean", torch.zeros(0)).cpu(), []
            for name, buffer in members.averaged.items():
                size = 0 if name in lacking else buffer.numel()
                means.append(lacking.get(name, stored[:size]).double().flatten())
                stored = stored[size:]
            outer["buffer_flight.mean"] = torch.cat(means)
            outer["buffer_flight.scalar"] = torch.zeros(1).double()
        return {**saved, "outer": outer, "tensors": saved["tensors"] | lacking}

    def _require_own(self, saved: Mapping[str, Any], live: Named) -> None:
        require_known_version("the state", "Rounds", saved.get("version", 0), STATE_VERSION)
        if not saved.keys() >= {"outer", "tensors"}:
            raise InputError("this is not a state_dict of mpitrain.torch.Rounds")
        theirs, ours = list(saved.get("share", [0, 1])), self._share()
        if theirs != ours:
            raise InputError(
                "the state is that of rank {} in an island of {}, and this is rank {} in one of "
                "{}".format(*theirs, *ours)
            )
        tensors = saved["tensors"]
        for name in live | tensors:
            both, resizable = name in live and name in tensors, name in self._members.buffers
            if not (both and (resizable or live[name].shape == tensors[name].shape)):
                raise InputError(f"the state is for another module: they differ in {name}")

    def _share(self) -> list[int]:
        return [self._shares.rank, self._shares.size]

    def _tensors(self, frozen: Container[str]) -> Named:
        members = self._flat.refresh()
        chosen = {name: tensor for name, tensor in members.frozen.items() if name in frozen}
        held = {name: shard(t) for name, t in (chosen | members.trained | members.buffers).items()}
        return held | {f"{name} (remainder)": r for name, r in self._flat.params.remainders.items()}

    def _on_arrays(self, turn: Turn, work: Callable[..., None], *arguments: Any) -> None:
        """While `work` runs, the flat arrays hold what `turn` needs of the module's values."""
        with working_on(self.device):
            part = self._flat.part_for(turn)
            part.read()
            try:
                work(*arguments)
                if turn.writes:
                    self.arrays.cut_short = True
                    part.write()
                    self.arrays.cut_short = False
            finally:
                part.params.release()

    def _copy_the_rest(self) -> None:
        alike.copy_from_first_rank(self._members.rest.values(), self.world, self.arrays.world)

    def _frozen_sums(self) -> dict[str, bytes]:
        return {name: alike.sums([t]).tobytes() for name, t in self._flat.refresh().frozen.items()}

    def _replicated_sums(self) -> np.ndarray:
        return alike.sums(t for t in self._flat.refresh().trained.values() if not is_sharded(t))

    def _require_island_alike(self, at_start: np.ndarray) -> None:
        assert self.island
        everyones = self.island.world.gather(self._replicated_sums())
        apart, moved = np.ptp(everyones, axis=0).sum(), np.abs(everyones[0] - at_start).sum()
        if moved or not at_start.size:  # a warm-up may begin at a rate of zero
            self._unchecked_start = None
        if apart > ISLAND_TOLERANCE * moved:
            raise InputError(
                f"the ranks of an island differ after step {self.steps}, so they cannot act as "
                "one: train through DistributedDataParallel(model), or call fully_shard(model)"
            )


def _island(asked: IslandSize | Island | None, world: World) -> Island | None:
    if isinstance(asked, Island):
        return asked if asked.world.size > 1 else None
    island = start.current_island() if world is everyone() and asked != 1 else None
    if asked not in (None, start.chosen_island_size() if island else 1):
        raise InputError(
            f"island = {asked!r} needs mpitrain.torch.init(island={asked!r}) before the model is "
            "wrapped, and Rounds over all the ranks"
        )
    return island and _island(island, world)
