"""A run in progress: the parts that the loop works with, set up from a job and a folder."""

import functools
import math
import sys
import time
from dataclasses import asdict
from typing import Any

from mpitrain import __version__, model_file, ops, pace
from mpitrain.bulletin import NO_WISH, Bulletin, Record, Wish, not_finite
from mpitrain.checkpoint import Checkpoints
from mpitrain.comm import library
from mpitrain.comm.world import World
from mpitrain.hardware import Hardware
from mpitrain.job import Job
from mpitrain.learner import Learner, validate
from mpitrain.metrics import MetricsLog
from mpitrain.progress_bar import ProgressBar
from mpitrain.replica import Replica
from mpitrain.run_folder import RunFolder
from mpitrain.sampling import short_sample
from mpitrain.stopwatch import Stopwatch
from mpitrain.warm_up import warm_up

MEMORY_ADVICE = "lower train.batch and raise train.accumulate to match, or make the model smaller"


class Run:
    """Making one is collective, and resumes from the folder's newest checkpoint."""

    def __init__(
        self, job: Job, folder: RunFolder, world: World, hardware: Hardware, quiet: bool
    ) -> None:
        self.folder, self.world, self.hardware = folder, world, hardware
        self._silent = quiet or world.rank > 0
        self.watch = Stopwatch()
        with world.together(), hardware.ops.memory_advice(MEMORY_ADVICE):
            self.learner = Learner(job, job.data.load(job.model.window), hardware.ops, world)
        hardware.start_threads(own_kernels=self.learner.model.uses_only_ops)
        with self.watch.phase("compile"):
            warm_up(self.learner, world)
        choice = None
        if job.outer.period == "auto":
            outer, choice = pace.choose(self.learner, job.outer, world)
            job = job.model_copy(update={"outer": outer})
        self.job = job
        self.replica = Replica(self.learner, job.outer, world)
        self.checkpoints = Checkpoints(folder.checkpoints, job.checkpoint, self.replica)
        self._earlier = self.checkpoints.restore()
        self.watch.seconds["train"] = self._earlier.get("train_seconds", 0.0)
        world.on_first_rank(lambda: folder.begin(job))
        with world.together():
            self._log = MetricsLog(folder.metrics, self.replica.steps) if world.rank == 0 else None

        self._introduce(choice)
        self._bar = ProgressBar(job.train.steps, "step", self.replica.steps, self._silent)
        self._adviser = pace.Adviser(job.outer)
        self._saved_at = time.monotonic()
        clock = functools.partial(self.watch.read, "train")
        self.bulletin = Bulletin(self.replica, job.outer.steps, clock, self._publish)
        world.barrier()

    def say(self, line: str) -> None:
        if not self._silent:
            self._bar.write(line)

    def wishes(self) -> Wish:
        config = self.job.checkpoint
        overdue = time.monotonic() - self._saved_at > 60 * config.every_minutes
        return Wish.CHECKPOINT if overdue and not config.every_steps else NO_WISH

    def validate(self) -> dict[str, float]:
        self.learner.ops.synchronize()
        with self.watch.phase("validation"):
            learner = self.learner
            return validate(learner.model, learner.data, self.world, self.job.train.batch)

    def save(self) -> None:
        self.learner.ops.synchronize()
        with self.watch.phase("checkpoint"):
            self.bulletin.flush()
            self.checkpoints.save(self._totals())
        self._saved_at = time.monotonic()

    def finish(self) -> dict[str, Any]:
        """Merge the ranks, measure the model and write it. Returns the summary."""
        totals, model, job = self._totals(), self.learner.model, self.job
        with self.watch.phase("finish"):
            self.replica.finish()
        measures = self.validate()
        if not (math.isfinite(measures["val_loss"]) and ops.all_finite(model.params)):
            raise not_finite("the final model")

        def write() -> dict[str, Any]:
            summary = self._summary(totals, measures)
            model_file.save(self.folder.model, model, job, self.learner.data.classes)
            self.folder.write_summary(summary)
            return summary

        return self.world.on_first_rank(write)

    def close(self) -> None:
        """Collective, so only for an end that all ranks share."""
        self.bulletin.close()
        self.replica.close()
        self._bar.close()
        if self._log:
            self._log.close()

    def _introduce(self, choice: str | None) -> None:
        outer, ranks = self.job.outer, self.world.size
        count = sum(value.size for value in self.learner.model.parameters.named().values())
        rule = outer.kind if outer.kind == "sync" else f"{outer.kind} every {outer.period} steps"
        lines = [
            f"{count:,} parameters, {rule}, {outer.wire} wire",
            f"{ranks} rank{'s' * (ranks > 1)} on {self.hardware.description}",
            choice,
            f"resuming from step {self.replica.steps}" if self.replica.steps else None,
        ]
        if not self._silent:
            print(*filter(None, lines), sep="\n", file=sys.stderr, flush=True)

    def _publish(self, records: list[Record]) -> None:
        if not (self._log and records):
            return
        self._log.write(records)
        loss = sum(record["loss"] for record in records) / len(records)
        self._bar.update(records[-1]["step"], f"loss {loss:.4f}")
        if advice := self._adviser.consider(records):
            self.say(advice)

    def _totals(self) -> dict[str, Any]:
        """What the run has taken, over all its starts. Collective."""
        seconds = self.watch.read("train")
        everyone = self.world.gather((seconds, asdict(self.replica.traffic)))
        new_steps = self.replica.steps - self._earlier.get("steps", 0)
        new = {
            "steps": new_steps,
            "tokens": new_steps * self.learner.targets_per_step * self.world.size,
            "wait_seconds": sum(t["wait_seconds"] for _, t in everyone) / self.world.size,
            "bytes_sent": sum(t["bytes_sent"] for _, t in everyone),
        }
        totals = {name: value + self._earlier.get(name, 0) for name, value in new.items()}
        return totals | {"train_seconds": max(seconds for seconds, _ in everyone)}

    def _summary(self, totals: dict[str, Any], measures: dict[str, float]) -> dict[str, Any]:
        learner, seconds = self.learner, totals["train_seconds"]
        apart = ("startup", "compile", "validation", "checkpoint", "finish")
        xp = learner.ops.xp
        return {
            "version": 1,
            "steps": totals["steps"],
            "ranks": self.world.size,
            **measures,
            "train_seconds": seconds,
            "tokens_per_second": totals["tokens"] / seconds,
            "wait_fraction": totals["wait_seconds"] / seconds,
            "bytes_sent": totals["bytes_sent"],
            **{f"{phase}_seconds": self.watch.read(phase) for phase in apart},
            "params_sha256": model_file.params_sha256(learner.model),
            "device": learner.ops.name,
            "threads": self.hardware.threads,
            "versions": {
                "mpitrain": __version__,
                "mpi": library.description(),
                xp.__name__: xp.__version__,
            },
            "sample": short_sample(learner.model, learner.data, self.job.seed),
        }
