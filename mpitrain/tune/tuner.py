"""Tunes a training job: the stages, then the winner's folds and the final model."""

import sys
from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mpitrain import hardware, preempt, watchdog
from mpitrain.comm.groups import Groups
from mpitrain.comm.world import World
from mpitrain.errors import Failure, InputError, shared
from mpitrain.job import Job
from mpitrain.progress_bar import ProgressBar
from mpitrain.run_folder import RunFolder, binding_keys
from mpitrain.tune.findings import Findings
from mpitrain.tune.folder import TuningFolder
from mpitrain.tune.journal import Entry
from mpitrain.tune.plan import Plan
from mpitrain.tune.runs import Runs, name_of
from mpitrain.tune.search import Outcome, Setting, Stage, StepwiseSearch
from mpitrain.vitals import sign_of_life


def tune(job: Job, out: Path, world: World, quiet: bool = False) -> dict[str, Any]:
    """Search `job.tune` in the folder `out`, or resume there, and return what `tuning.json` holds.

    Collective.
    """
    silent = quiet or world.rank > 0
    with preempt.listening(), watchdog.watching(world, job.watchdog.seconds), ExitStack() as parts:
        world.require_same("the job", job.toml())
        with world.together():
            plan, folder = Plan(job), TuningFolder(out)
            size = plan.group_size(world.size)
        subject = binding_keys(plan.base) | {
            "tune.group_size": size,
            "the data's fingerprint": world.on_first_rank(plan.check_data),
        }
        world.on_first_rank(folder.require_own)
        machine = hardware.claim(job.train, world)
        parts.enter_context(RunFolder(out).claimed(world))
        groups = Groups(world, size, while_idle=sign_of_life)
        parts.enter_context(world.closing(groups.close))
        runs = Runs(folder, subject, world, groups, machine)
        if not silent:
            layout = f"{_some(groups.count, 'group')} of {_some(size, 'rank')}"
            print(*plan.describe(), layout, sep="\n", file=sys.stderr, flush=True)
        return _Tuner(plan, folder, runs, world, silent).run()


class _Tuner:
    """Every rank follows the same search, and rank 0 writes it down."""

    def __init__(
        self, plan: Plan, folder: TuningFolder, runs: Runs, world: World, silent: bool
    ) -> None:
        self._plan, self._folder, self._runs, self._world = plan, folder, runs, world
        self._silent, self._metric = silent, plan.options.metric
        self._findings = Findings(plan)
        self._trials_per_pass = sum(len(each.values) for each in plan.candidates.values())
        # Progress counts the trials of all stages, then the folds and the final model.
        self._done = 0
        self._bar = ProgressBar(self._trials_per_pass + plan.folds + 1, "trial", silent=silent)

    def run(self) -> dict[str, Any]:
        search = StepwiseSearch(self._evaluate, self._identify, self._metric != "val_loss")
        values = {key: each.values for key, each in self._plan.candidates.items()}
        try:
            for stage in search.stages(values, {}, self._plan.options.repeat):
                self._end_stage(stage)
            self._train_winner()
        finally:
            self._bar.close()
        return self._findings.tuning()

    def _identify(self, setting: Setting) -> Hashable:
        job = self._trial(setting)
        return name_of(job) if isinstance(job, Job) else job

    def _trial(self, setting: Setting) -> Job | Outcome:
        try:
            return self._plan.trial(setting)
        except InputError as error:
            return Outcome(error=str(error))

    def _evaluate(self, settings: list[Setting]) -> list[Outcome]:
        stages, keys = len(self._findings.stages), list(self._plan.candidates)
        key = keys[stages % len(keys)]
        if stages >= len(keys):  # how many more passes there will be, nobody knows
            self._bar.close()
            total = (stages // len(keys) + 1) * self._trials_per_pass + self._plan.folds + 1
            self._bar = ProgressBar(total, "trial", self._done, self._silent)
        trials = list(map(self._trial, settings))
        labels = (f"{key} = {setting[key]!r}" for setting in settings)
        jobs = {
            label: job for label, job in zip(labels, trials, strict=True) if isinstance(job, Job)
        }
        outcomes = iter(self._train(jobs))
        return [next(outcomes) if isinstance(trial, Job) else trial for trial in trials]

    def _train(self, labelled: dict[str, Job]) -> list[Outcome]:
        def announce(place: int, entry: Entry) -> None:
            outcome = self._outcome(entry)
            result = f"failed: {outcome.error}" if outcome.error else f"{outcome.score:.4f}"
            self._say(f"  {list(labelled)[place]}: {result}")
            self._done += 1
            self._bar.update(self._done)

        return list(map(self._outcome, self._runs.train(list(labelled.values()), announce)))

    def _outcome(self, entry: Entry) -> Outcome:
        if self._metric in entry:
            return Outcome.scored(entry[self._metric])
        return Outcome(error=entry.get("error", f"the model does not measure {self._metric}"))

    def _end_stage(self, stage: Stage) -> None:
        self._findings.stages.append(stage)
        self._done = sum(len(each.trials) for each in self._findings.stages)
        if stage.best is None:
            self._publish()
            trials = (self._trial(trial.setting) for trial in stage.trials)
            self._runs.forget([job for job in trials if isinstance(job, Job)])
            raise shared(stage.failure())
        self._say(f"chose {stage.key} = {stage.best.setting[stage.key]!r}")
        # While a restart only goes over old ground, the files are already further on.
        if self._runs.trained:
            self._publish()

    def _train_winner(self) -> None:
        """Unless trials were shortened, the winning one is the final model already."""
        best, folds = self._findings.best, self._plan.folds
        with self._world.together():
            final = self._plan.job(best)
        self._world.on_first_rank(lambda: self._folder.write_best(self._plan.tables(best)))
        jobs = {"final model": final}
        jobs |= {f"fold {n} of {folds}": self._plan.fold(best, n) for n in range(1, folds + 1)}
        self._findings.final, *self._findings.folds = self._train(jobs)
        self._publish()
        if error := self._findings.final.error:
            self._runs.forget([final])
            raise shared(Failure(f"the final model failed: {error}"))
        self._world.on_first_rank(lambda: self._folder.link_final(name_of(final)))

    def _publish(self) -> None:
        def write() -> None:
            self._folder.write_tuning(self._findings.tuning())
            self._folder.write_trials(self._findings.rows())

        self._world.on_first_rank(write)

    def _say(self, line: str) -> None:
        if not self._silent:
            self._bar.write(line)


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
