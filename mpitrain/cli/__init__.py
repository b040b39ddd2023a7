"""The `mpitrain` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from mpitrain import __version__
from mpitrain.comm import launch
from mpitrain.errors import Failure, InputError, Stopped

COMMANDS = {
    "train": "train a job, or resume it",
    "init": "start a new job file",
    "check": "validate a job and its data, and estimate its memory",
    "prepare": "tokenize text into shards",
    "submit": "send a job to SLURM",
    "doctor": "diagnose MPI, the GPUs and the network",
    "inspect": "describe a run or a checkpoint",
    "report": "write an HTML page about some runs",
    "eval": "measure a trained model on held-out data",
    "sample": "generate text from a trained model",
    "export": "write a trained model as safetensors",
    "experiment": "run a file of jobs and seeds, and tabulate them",
    "predict": "predict throughput from bytes, bandwidth, latency and ranks",
    "tune": "search hyperparameters one at a time",
    "trees": "fit, apply and explain direction-keeping tree ensembles",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    # Otherwise every rank's BLAS starts a thread on every core before anything can size it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        arguments = _parse(argv)
        _launch_if_asked(getattr(arguments, "ranks", None), argv)
        arguments.run(arguments)
    except Failure as failure:
        return _report(failure)
    return 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="mpitrain", description="Train across machines on a slow network."
    )
    parser.add_argument("--version", action="version", version=f"mpitrain {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            module = importlib.import_module(f"mpitrain.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)


def _launch_if_asked(ranks: int | None, argv: Sequence[str]) -> None:
    """Honour -n. The ranks it starts see it again, and find that it is already met."""
    meant = launch.intended()
    started = meant.size if meant else 1
    if ranks is None or ranks == started:
        return
    if started == 1:
        launch.become_launcher(ranks, argv)
    error = InputError(f"-n {ranks} was given under a launcher that started {started} ranks")
    error.shared = True
    raise error


def _report(failure: Failure) -> int:
    def say() -> None:
        label = "" if isinstance(failure, Stopped) else "error: "
        print(f"mpitrain: {label}{failure}", file=sys.stderr, flush=True)

    meant = launch.intended()
    world = sys.modules.get("mpitrain.comm.world")
    if world and not failure.shared and world.has_company():
        world.abort(say, failure.exit_code)
    if meant is None or meant.rank == 0:
        say()
    return failure.exit_code
