"""Checkpoints: a folder for each, with a file for each rank and a manifest that is written last."""

import json
import shutil
from pathlib import Path
from typing import Any

from mpitrain import ops
from mpitrain.bulletin import not_finite
from mpitrain.errors import InputError
from mpitrain.files import create_hdf5, open_hdf5, require_known_version, write_text, writing
from mpitrain.job import CheckpointConfig
from mpitrain.replica import Replica

VERSION = 1
MANIFEST = "manifest.json"


class Checkpoints:
    def __init__(self, folder: Path, config: CheckpointConfig, replica: Replica) -> None:
        self._folder, self._config, self._replica = folder, config, replica
        self._world = replica.world

    def save(self, totals: dict[str, Any]) -> None:
        """Collective. `totals` are the first rank's, and `restore` gives them back."""
        world, steps = self._world, self._replica.steps
        state = {name: ops.of(a).to_host(a) for name, a in self._replica.state().items()}
        if not all(world.gather(all(map(ops.all_finite, state.values())))):
            raise not_finite(f"the model after step {steps}")
        folder = self._folder / f"step-{steps:09d}"
        with world.together():
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            with create_hdf5(folder / f"rank-{world.rank}.h5", "checkpoint", VERSION) as file:
                file.update(state)
        manifest = {
            "version": VERSION,
            "steps": steps,
            "ranks": world.size,
            "data": self._replica.learner.data.fingerprint,
            "totals": totals,
        }
        world.on_first_rank(lambda: self._commit(folder, manifest))

    def restore(self) -> dict[str, Any]:
        """Go back to the newest checkpoint, if there is one. Collective."""
        world = self._world
        whole = world.on_first_rank(self._whole)
        if not whole:
            return {}
        state = self._replica.state()
        with world.together():
            manifest = json.loads((whole[-1] / MANIFEST).read_text())
            require_known_version(whole[-1], "checkpoint", manifest["version"], VERSION)
            if manifest["ranks"] != world.size:
                raise InputError(f"{whole[-1]} is from {manifest['ranks']} ranks")
            if manifest["data"] != self._replica.learner.data.fingerprint:
                raise InputError(f"the data at data.path has changed since {whole[-1]} was written")
            with open_hdf5(whole[-1] / f"rank-{world.rank}.h5", "checkpoint", VERSION) as file:
                for name, array in state.items():
                    ops.of(array).upload(file[name][...], array)
        self._replica.skip_to(manifest["steps"])
        return manifest["totals"]

    def _whole(self) -> list[Path]:
        return sorted(path.parent for path in self._folder.glob(f"step-*/{MANIFEST}"))

    def _commit(self, folder: Path, manifest: dict[str, Any]) -> None:
        write_text(folder / MANIFEST, json.dumps(manifest, indent=2))
        for old in self._whole()[: -self._config.keep]:
            (old / MANIFEST).unlink()
            shutil.rmtree(old)
