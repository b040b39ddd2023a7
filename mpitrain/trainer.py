"""The training loop."""

from pathlib import Path
from typing import Any

from mpitrain import hardware as machine
from mpitrain.comm.world import World
from mpitrain.errors import Failure
from mpitrain.hardware import Hardware
from mpitrain.job import Job
from mpitrain.run import Run
from mpitrain.run_folder import RunFolder


def train(
    job: Job, out: Path, world: World, hardware: Hardware | None = None, quiet: bool = False
) -> dict[str, Any]:
    """Train `job` in the folder `out`, or resume it there, and return its summary. Collective.

    Pass `hardware` when `world` is only some of the ranks on its nodes.
    """
    world.require_same("the job", job.toml())
    folder = RunFolder(out)
    job = world.on_first_rank(lambda: folder.reconcile(job))
    if summary := world.on_first_rank(folder.read_summary):
        return summary
    run = Run(job, folder, world, hardware or machine.claim(job.train, world), quiet)
    try:
        _take_steps(run)
        summary = run.finish()
    except Failure as failure:
        if failure.shared:
            run.close()
        raise
    run.close()
    return summary


def _take_steps(run: Run) -> None:
    job, replica = run.job, run.replica
    with run.watch.phase("train"):
        while replica.steps < job.train.steps:
            rate = replica.step()
            wishes = run.bulletin.note_step(rate, run.wishes)
            if _is_due(replica.steps, job.train.validate_every):
                wishes |= run.bulletin.flush(run.validate())
            last = replica.steps == job.train.steps
            if wishes or last or _is_due(replica.steps, job.checkpoint.every_steps):
                run.save()


def _is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
