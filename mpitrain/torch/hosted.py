"""Rounds inside a framework's loop, which takes all ranks to hold one model and one optimizer.

Here each rank has its own, so each adds a file to the framework's checkpoints.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
from torch import nn

from mpitrain.comm.world import everyone
from mpitrain.errors import InputError
from mpitrain.outer import OuterConfig
from mpitrain.torch import start
from mpitrain.torch.packing import TensorPacker
from mpitrain.torch.rounds import Rounds
from mpitrain.torch.start import Island, IslandSize
from mpitrain.util.files import replacing, require_known_version, writing

VERSION = 1
_OWN_KEYWORDS = ("device", "average_buffers")


class HostedRounds:
    """`outer` is the keywords of `Rounds`. Every method is collective."""

    def __init__(self, outer: Mapping[str, Any] | None) -> None:
        self.world, self._outer = everyone(), dict(outer or {})
        with self.world.together():
            keys = {key: value for key, value in self._outer.items() if key not in _OWN_KEYWORDS}
            OuterConfig.parse(keys, "outer")
        self.island_size: IslandSize = self._outer.pop("island", start.chosen_island_size())
        self.rounds: Rounds | None = None
        # The rounds' state from just before the last merge: training may yet be resumed from there.
        self._unmerged: dict[str, Any] | None = None

    def begin(self, module: nn.Module, island: Island | None) -> None:
        if self.rounds:
            self.rounds.close()
        # None would mean whichever `init` last started.
        self.rounds, self._unmerged = Rounds(module, island=island or 1, **self._outer), None

    def step(self, lr: float) -> None:
        assert self.rounds
        if self._unmerged:  # training goes on after all
            self.begin(self.rounds.module, self.rounds.island)
        self.rounds.step(lr)

    def merge(self) -> None:
        """Give every rank the merged model, if that has not been done."""
        if self.rounds and not self._unmerged:
            self._unmerged = self.rounds.state_dict()
            self.rounds.finish()

    def save(self, folder: Path, own: Mapping[str, Any]) -> None:
        """Write this rank's rounds, and what else is its `own`. All have, when it returns."""
        assert self.rounds
        path = self._file(folder)
        state = {"version": VERSION, "rounds": self._unmerged or self.rounds.state_dict(), **own}
        with self.world.together():
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as aside:
                safetensors.numpy.save_file(TensorPacker().pack(state), aside)

    def load(self, folder: Path) -> dict[str, Any] | None:
        """Restore the rounds, and return the rest. None if these ranks saved nothing there."""
        assert self.rounds
        path = self._file(folder)
        if not any(self.world.gather(path.exists())):
            if self.world.rank == 0:
                warnings.warn(
                    f"{folder} holds no rounds of {self.world.size} ranks, so all go on from the "
                    "first rank's model and optimizer",
                    stacklevel=2,
                )
            return None
        with self.world.together():
            try:
                state = TensorPacker().unpack(safetensors.numpy.load_file(path))
            except (OSError, safetensors.SafetensorError, ValueError, KeyError) as error:
                problem = "is damaged" if path.exists() else "is missing"
                raise InputError(f"{path} {problem}: resume from an earlier checkpoint") from error
            require_known_version(path, "rank's state", state["version"], VERSION)
        self.rounds.load_state_dict(state["rounds"])
        return state

    def _file(self, folder: Path) -> Path:
        return folder / f"rounds-{self.world.rank}-of-{self.world.size}.state"
