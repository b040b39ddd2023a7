"""Trains an experiment's runs: on the ranks that a launcher gave it, or on ranks that it starts."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from mpitrain import hardware
from mpitrain.comm import launch
from mpitrain.comm.world import World
from mpitrain.errors import Diverged, Failure, InputError, Stopped
from mpitrain.experiments import outcomes
from mpitrain.experiments.plan import Trial
from mpitrain.hardware import Hardware
from mpitrain.trainer import train

# Runs under their numbers in the file, counted from zero.
Numbered = dict[int, Trial]


def train_on(world: World, trials: Numbered, out: Path) -> None:
    """Collective. Runs that need fewer ranks than `world` has are trained side by side."""
    with world.together():
        for trial in trials.values():
            if trial.setting.ranks > world.size:
                raise InputError(f"the launcher started {world.size} ranks: too few for {trial}")
    for ranks, alike in _by_ranks(trials).items():
        teams, team = world.size // ranks, world.rank // ranks
        devices = _claim_hardware(alike, world)
        mine, failure = world.split(team), None
        try:
            for number in list(alike)[team::teams] if team < teams else ():
                _train_one(number, alike[number], out, mine, devices[number])
        except Failure as error:
            if not error.shared:
                raise
            failure = error
        mine.free()
        with world.together():
            if failure:
                raise failure


def start_ranks_for(trials: Numbered, command: Sequence[str]) -> None:
    """Launch `mpitrain COMMAND --only ...` once for each rank count, as launches are slow."""
    for ranks, alike in _by_ranks(trials).items():
        launcher, environment = launch.launcher(ranks)
        ours = [sys.executable, "-P", "-m", "mpitrain", *command, "--only", *map(str, alike)]
        with subprocess.Popen([*launcher, *ours], env=environment) as child:
            code = _wait_passing_signals_on(child)
        if code:  # the ranks have said why
            sys.exit(code if code > 0 else Failure.exit_code)


def _wait_passing_signals_on(child: subprocess.Popen) -> int:
    received = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        if number != signal.SIGINT:  # which a terminal sends to the launcher as well
            child.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    earlier = {number: signal.signal(number, pass_on) for number in numbers}
    code = child.wait()
    for number, handler in earlier.items():
        signal.signal(number, handler)
    if received and code == 0:
        raise Stopped("stopped between two runs: the same command goes on")
    return code


def _by_ranks(trials: Numbered) -> dict[int, Numbered]:
    groups: dict[int, Numbered] = {}
    for number, trial in trials.items():
        groups.setdefault(trial.setting.ranks, {})[number] = trial
    return groups


def _claim_hardware(trials: Numbered, world: World) -> dict[int, Hardware]:
    """All ranks share out the nodes beforehand, since teams cannot wait for each other later."""
    claimed: dict[tuple, Hardware] = {}
    devices = {}
    for number, trial in trials.items():
        config = trial.job.train
        if (needs := (config.device, config.threads, config.deterministic)) not in claimed:
            claimed[needs] = hardware.claim(config, world)
        devices[number] = claimed[needs]
    return devices


def _train_one(number: int, trial: Trial, out: Path, team: World, device: Hardware) -> None:
    try:
        summary = train(trial.job, out / trial.folder, team, device, quiet=True)
        news = f"loss {summary['val_loss']:.4f} in {summary['train_seconds']:.1f} s"
    except Diverged as error:
        message, news = str(error), "diverged"
        team.on_first_rank(lambda: outcomes.record_divergence(trial, out, message))
    if team.rank == 0:
        print(f"run {number} ({trial}): {news}", file=sys.stderr, flush=True)
