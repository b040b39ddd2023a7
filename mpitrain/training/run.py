"""A run in progress: what the loop does besides taking steps."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from mpitrain import ops
from mpitrain.data import Batch
from mpitrain.errors import not_finite, shared
from mpitrain.inference.measure import validate
from mpitrain.runs import restarts
from mpitrain.runs.folder import RunFolder
from mpitrain.runs.logs import Logs
from mpitrain.runs.metrics import Record
from mpitrain.stopping import signals
from mpitrain.stopping.vote import voting
from mpitrain.training import auto, summary
from mpitrain.training.figures import SharedFigures, uncharged
from mpitrain.training.saves import Saves
from mpitrain.training.start_up import Start
from mpitrain.util import vitals
from mpitrain.weights import model_h5

# A request to stop lets a validation go on for this long, and then cuts it short.
VALIDATION_GRACE_SECONDS = 10.0


class Run:
    """Making one, and every method, is collective. `parts` closes it."""

    def __init__(self, start: Start, folder: RunFolder, quiet: bool, parts: ExitStack) -> None:
        self.job, self.replica, self._hardware, self.watch, self._origin, _ = start
        self._folder, self._learner, self._quiet = folder, self.replica.learner, quiet
        self._world = world = self.replica.world
        self._first_step, saved = self.replica.steps, self._origin.saved
        self._earlier = saved.manifest.totals if saved else {}
        if self._origin.is_parent:
            self._earlier = self._earlier | {"starts": 0}

        self._logs, self._adviser = Logs(), auto.Adviser(self.job.outer)
        parts.callback(self._logs.close)
        world.on_first_rank(self._open_logs)
        self._figures = SharedFigures(
            world,
            self._learner.model.params,
            self.replica.traffic,
            self.job.outer.steps,
            self.replica.diagnostics,
            self._clock,
            self._publish,
        )
        parts.enter_context(world.closing(self._figures.close))
        self.saves = Saves(start, folder, self._figures, self._logs, self._totals, parts)
        if self._origin.is_parent:  # which may be pruned, and must not be needed again
            self.saves.checkpoint(background=True)
        self._vote = parts.enter_context(voting(world, self._wants_to_stop))
        parts.callback(setattr, vitals, "step", None)
        world.barrier()

    def may_take_step(self) -> bool:
        """False at the end, or at the step at which the ranks have agreed to stop."""
        step = self.replica.steps + 1
        going = step <= self.job.train.steps and self._vote.allows(step)
        vitals.step = step if going else None
        return going

    def note_step(self, rate: float) -> None:
        step, learner = self.replica.steps, self._learner
        record = {"step": step, "lr": rate, "tokens": self._tokens()}
        self._figures.note_step(record, learner.loss, learner.optimizer.squares)
        # Saves go by the ranks' shared timings, which would otherwise take two rounds to come.
        if step == self._first_step + 1 and not self.validates_now():
            self._figures.flush()

    def validates_now(self) -> bool:
        every = self.job.train.validate_every
        return every > 0 and self.replica.steps % every == 0

    def log_validation(self) -> None:
        self._learner.ops.synchronize()
        with self.watch.phase("validation"):
            with self._merged():
                measures = self._validate()
            self._figures.flush(measures)

    def finish(self) -> dict[str, Any]:
        """Merge the ranks, measure the model and write it. Returns the summary."""
        learner, steps = self._learner, self.replica.steps
        where = f"at step {steps} of {self.job.train.steps}, which is saved"
        if steps < self.job.train.steps:
            signals.stop_if_asked(self._world, where)
        with self.watch.phase("finish"), uncharged(self.replica.traffic):
            self.replica.finish()
        with self.watch.phase("validation"):
            measures = self._validate()
        if not measures:
            signals.stop_if_asked(self._world, where)
        if not (math.isfinite(measures["val_loss"]) and ops.all_finite(learner.model.params)):
            raise shared(not_finite("the final model"))
        totals, folder = self._totals(), self._folder

        def write() -> dict[str, Any]:
            position = self.saves.position()
            model_h5.save(folder.model, learner.model, self.job.toml(), learner.data, position)
            result = summary.summarise(learner, self._hardware, totals, measures)
            result["restarts"] = restarts.read(folder.path)
            if parent := self._origin.record.get("from"):
                result["from"] = parent
            folder.write_summary(result)
            self._logs.tell_dashboards([{"step": steps, "seconds": self._clock()} | measures])
            signals.note_progress()
            return result

        return self._world.on_first_rank(write)

    def _open_logs(self) -> None:
        job, folder, logs, steps = self.job, self._folder, self._logs, self.replica.steps
        logs.open(folder.metrics, steps)
        if not self._quiet:
            logs.show_progress(steps, job.train.steps, "tokens" if job.model.window else "examples")
        if job.log.tensorboard:
            from mpitrain.runs.tensorboard_log import TensorBoardLog

            logs.add_dashboard("TensorBoard", lambda: TensorBoardLog(folder.tensorboard, steps))
        if job.log.wandb:
            from mpitrain.runs.wandb_log import WandbLog

            project, name = job.log.wandb, self._origin.record["id"]
            logs.add_dashboard("W&B", lambda: WandbLog(folder.path, project, name, job.tables()))

    def _publish(self, records: list[Record]) -> None:
        if self._world.rank > 0 or not records:
            return
        if "compute" in records[-1]:
            steps = self.replica.steps_taken(records[0]["step"] - 1, records[-1]["step"])
            seconds = len(records) * self._figures.timing.step_seconds
            rate = round(steps * self._learner.targets_per_step / seconds, 1)
            records[-1] |= summary.speed(rate, self._learner, self._hardware)
        self._logs.publish(records)
        if not self._quiet and (advice := self._adviser.consider(records)):
            self._logs.say(advice)

    @contextmanager
    def _merged(self) -> Iterator[None]:
        """Inside, every rank holds the mean of all their models. Then each has its own back."""
        model, apart = self._learner.model, self.replica.island.size < self._world.size
        arrays = [model.buffers, *([model.params] if self.replica.rounds and apart else [])]
        own = [np.array(self._learner.ops.to_host(array)) for array in arrays]
        for array in arrays:
            ops.change_on_host(array, self._world.average)
        yield
        for values, array in zip(own, arrays, strict=True):
            self._learner.ops.upload(values, array)
        model.parameters.refresh_weights()

    def _validate(self) -> dict[str, float]:
        """Empty if a request to stop cut it short."""
        vitals.step, cut_short, deadline = None, False, math.inf

        def until_stopped(batches: Iterator[Batch]) -> Iterator[Batch]:
            nonlocal cut_short, deadline
            for batch in batches:
                if cut_short := time.monotonic() > deadline:
                    return
                yield batch
                vitals.sign_of_life()
                if self._vote.called:
                    deadline = min(deadline, time.monotonic() + VALIDATION_GRACE_SECONDS)

        learner, size = self._learner, self.job.train.batch
        measures = validate(learner.model, learner.data, self._world, size, until_stopped)
        return {} if any(self._world.gather(cut_short)) else measures

    def _wants_to_stop(self) -> object:
        return signals.asked() or self.saves.saver.failure or self._logs.failure

    def _clock(self) -> float:
        return self._earlier.get("train_seconds", 0.0) + self.watch.read("train")

    def _tokens(self) -> int:
        steps = self.replica.steps_taken(self._first_step, self.replica.steps)
        return int(self._earlier.get("tokens", 0)) + steps * self._learner.targets_per_step

    def _totals(self) -> dict[str, float]:
        traffic, steps = self.replica.traffic, self.replica.steps
        return summary.totals(
            self._world, traffic, steps, self._tokens(), self.watch, self._earlier
        )
