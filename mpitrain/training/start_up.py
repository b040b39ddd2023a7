"""From a job and a folder to a replica that is ready for its next step."""

import importlib
import itertools
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from mpitrain.comm import launch
from mpitrain.comm.hardware import Hardware
from mpitrain.comm.world import World
from mpitrain.job import length
from mpitrain.job.schema import Job
from mpitrain.runs import metrics, same_job
from mpitrain.runs.folder import RunFolder
from mpitrain.runs.logs import MetricsLog
from mpitrain.stopping import signals
from mpitrain.training import auto, memory, origin, precision
from mpitrain.training.origin import Origin
from mpitrain.training.replica import Replica
from mpitrain.training.stopwatch import Stopwatch
from mpitrain.training.warm_up import warm_up
from mpitrain.util.words import counted

STARTING = "before training began"


class Start(NamedTuple):
    # With all that was "auto" resolved.
    job: Job
    replica: Replica
    hardware: Hardware
    watch: Stopwatch
    origin: Origin
    # For each rank, the first rank of its island.
    islands: list[int]


def start_up(
    job: Job,
    folder: RunFolder,
    parent: Path | None,
    world: World,
    hardware: Hardware,
    quiet: bool,
    parts: ExitStack,
) -> Start:
    """Collective. Writes nothing until the job can no longer be refused. `parts` closes it."""
    watch = Stopwatch()
    world.on_first_rank(lambda: _require_fit_to_start(job, folder, parent))
    start = origin.find(job, folder, parent, world)
    with world.together():
        job = job.with_code()
    job = _with_speeds_that_fit(job, start, world.size, world.on_first_rank(folder.job.exists))
    with hardware.ops.memory_advice(memory.advice(job.model)):
        learner = origin.learner_for(job, start, hardware.ops, world)
    signals.stop_if_asked(world, STARTING)

    hardware.start_threads(learner.model.uses_only_ops or learner.model.uses_pytorch)
    with hardware.ops.memory_advice(memory.advice(job.model)):
        with watch.phase("compile"):
            job, choices = precision.settle(job, learner, world)
            warm_up(learner, world)
        if job.outer.undecided:
            outer, why = auto.choose(learner, job.outer, world)
            job = job.model_copy(update={"outer": outer})
            choices.append(why)
        replica = Replica(learner, job.outer, world)
    parts.enter_context(world.closing(replica.close))
    islands = world.gather(replica.island.gather(world.rank)[0])
    origin.load(start, replica, islands)
    at = learner.position(replica.steps)
    so_far = learner.data, world.size, replica.steps, at["examples"] - at["inherited"]
    with world.together():
        learner.job = job = length.in_steps(job, *so_far)
    amount = f"{counted(job.train.steps, 'step')}: {length.described(job, *so_far)}"
    signals.stop_if_asked(world, STARTING)

    world.on_first_rank(lambda: _begin(job, folder, start, replica.steps))
    if world.rank == 0:
        lines = [] if quiet else [*_introduction(job, replica, hardware), amount, *choices]
        if start.damaged or not quiet:
            lines += _resumption(job, start, world)
        sys.stderr.writelines(f"{line}\n" for line in lines)
    return Start(job, replica, hardware, watch, start, islands)


def _require_fit_to_start(job: Job, folder: RunFolder, parent: Path | None) -> None:
    if not (parent or folder.stored_tables()):
        job.require_fit_to_start()
    for name in ("tensorboard", "wandb"):
        if getattr(job.log, name):
            importlib.import_module(f"mpitrain.runs.{name}_log")  # needs its extra


def _with_speeds_that_fit(job: Job, start: Origin, ranks: int, has_begun: bool) -> Job:
    """Shares that were meant for other ranks give way to the saved ones, or are measured."""
    if not (isinstance(job.outer.speeds, list) and (has_begun or start.saved)):
        return job
    known = [job.outer.speeds, start.job.outer.speeds if start.saved else None]
    if launch.MEASURE_SPEEDS in os.environ:
        known = []
    fitting = (each for each in known if isinstance(each, list) and len(each) == ranks)
    return job.model_copy(update={"outer": job.outer.changed(speeds=next(fitting, "auto"))})


def _begin(job: Job, folder: RunFolder, start: Origin, steps: int) -> None:
    folder.begin(job.toml(), list(start.damaged), start.record)
    # A branch's curve begins with its parent's.
    if start.is_parent and start.folder.parent.name == "checkpoints":
        earlier = metrics.read(RunFolder(start.folder.parents[1]).metrics)
        log = MetricsLog(folder.metrics, 0)
        log.write(itertools.takewhile(lambda record: record["step"] <= steps, earlier))
        log.close()


def _introduction(job: Job, replica: Replica, hardware: Hardware) -> list[str]:
    outer, ranks = job.outer, counted(replica.world.size, "rank")
    count = sum(value.size for value in replica.learner.model.parameters.named().values())
    rule = outer.label("kind") + f" every {counted(outer.steps, 'step')}" * outer.has_rounds
    return [
        f"{count:,} parameters, {rule}, {outer.label('wire')} wire",
        f"{ranks} on {hardware.description}, in {job.train.precision}",
        *replica.learner.data.notes,
    ]


def _resumption(job: Job, start: Origin, world: World) -> list[str]:
    if not start.saved:
        checkpoint = start.inputs.weights_checkpoint
        return [f"starting from the weights in {checkpoint}"] if checkpoint else []
    steps, ranks = start.saved.manifest.steps, start.saved.manifest.ranks
    resized = f", saved by {counted(ranks, 'rank')}" if ranks != world.size else ""
    if start.is_parent:
        changes = same_job.differences(*map(same_job.binding_keys, (start.job, job)))
        lines = [f"  {key}: {old!r} -> {new!r}" for key, (old, new) in changes.items()]
        return [f"branching from step {steps} in {start.folder}{resized}", *lines]
    lines = [
        f"warning: {problem}; set aside as {folder.name}.damaged, falling back to an older one"
        for folder, problem in start.damaged.items()
    ]
    return [*lines, f"resuming from step {steps}{' (a snapshot)' * start.is_snapshot}{resized}"]
