"""Kills random ranks at random instants, and checks that every run still ends bit for bit the same.

    python -m benchmarks.chaos [--kills 100] [--ranks 2] [--library mpich] [--rules ...]

The kills are dealt out over every rule and wire. They come in turn while steps are being taken,
while a checkpoint is being written, and while the ranks start up and resume.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import get_args

from mpitrain.comm.formats import BITS
from mpitrain.outer.config import Kind
from tests.jobs import metrics, steps_logged, summary, write_tiny_job
from tests.ranks import LIBRARIES, finish

STEPS = 120
# Checkpoints fall at every step of a round, so with and without a reduction in flight.
KEYS = [f"train.steps={STEPS}", "checkpoint.every_steps=7", "checkpoint.keep=2", "inner.kind=adamw"]
MOMENTS = ["stepping", "writing", "stepping", "writing", "starting"]
HANG_SECONDS = 120


def train_in_turn(folder, *names):
    """On each rank: train these runs, since a launch costs more than a run does."""
    from mpitrain import job_file
    from mpitrain.comm.world import everyone
    from mpitrain.files import write_text
    from mpitrain.trainer import train

    world = everyone()
    pids = world.gather(os.getpid())
    for name in names:
        rule, wire, *fragments = Path(name).name.split("_")
        keys = [*KEYS, f"outer.kind={rule}", f"outer.wire={wire}"]
        keys += [f"outer.fragments={count}" for count in fragments]
        job = job_file.load(Path(folder, "tiny.toml"), keys)
        if name == names[-1] and world.rank == 0:
            write_text(Path(folder, "pids.json"), json.dumps(pids))
        train(job, Path(folder, name), world, quiet=True)


class Chaos:
    def __init__(self, folder, mpi, ranks, seed):
        self.folder, self.mpi, self.ranks, self.random = folder, mpi, ranks, random.Random(seed)
        self.tally = Counter()
        write_tiny_job(folder)

    def run(self, cases, kills):
        """Returns the cases that ended differently from their unbroken runs."""
        moments, earlier = itertools.cycle(MOMENTS), []
        for n, case in enumerate(cases):
            share = len(range(n, kills, len(cases)))
            for step in sorted(self.random.sample(range(1, STEPS - 14), share)):
                moment = next(moments)
                while not self._kill(earlier, f"killed/{case}", moment, step):
                    shutil.rmtree(self.folder / "killed" / case)  # it finished first: try again
                earlier = []
            earlier.append(f"killed/{case}")
        finish(self._start(*earlier, *(f"unbroken/{case}" for case in cases)))
        return [
            case for case in cases if self._result("killed", case) != self._result("unbroken", case)
        ]

    def _start(self, *names):
        (self.folder / "pids.json").unlink(missing_ok=True)
        return self.mpi.start(self.ranks, "-m", "benchmarks.chaos", "--train", self.folder, *names)

    def _kill(self, earlier, name, moment, step):
        out, launcher = self.folder / name, self._start(*earlier, name)

        def await_(condition):
            deadline = time.monotonic() + HANG_SECONDS
            while not condition() and launcher.poll() is None and time.monotonic() < deadline:
                time.sleep(0.0005)

        def is_writing():
            return any(out.glob("checkpoints/*.partial"))

        await_((self.folder / "pids.json").exists)
        if moment != "starting":
            # What an earlier start left unfinished is cleared away before the log grows.
            logged = steps_logged(out)
            await_(lambda: steps_logged(out) > max(logged, step))
        if moment == "writing":
            await_(is_writing)
        time.sleep(
            self.random.uniform(0, {"starting": 1.0, "stepping": 0.02, "writing": 0.002}[moment])
        )
        with suppress(FileNotFoundError, ProcessLookupError):
            pids = json.loads((self.folder / "pids.json").read_text())
            if launcher.poll() is None:
                os.kill(self.random.choice(pids), signal.SIGKILL)
        result = finish(launcher, expect=None, timeout=HANG_SECONDS)
        if (out / "summary.json").exists():
            return False
        assert "mpitrain: error" not in result.stderr and "warning" not in result.stderr, result
        self.tally.update({"kills": 1, "kills that left a checkpoint half-written": is_writing()})
        return True

    def _result(self, group, case):
        out = self.folder / group / case
        return summary(out)["params_sha256"], [(r["step"], r["loss"]) for r in metrics(out)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--library", choices=LIBRARIES, default="mpich")
    parser.add_argument("--rules", nargs="+", choices=get_args(Kind), default=get_args(Kind))
    parser.add_argument("--train", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return train_in_turn(*arguments.train)
    cases = [f"{rule}_{wire}" for rule in arguments.rules for wire in BITS]
    cases += ["co2-carry_int4_2"] if "co2-carry" in arguments.rules else []  # in two fragments
    with tempfile.TemporaryDirectory() as folder:
        chaos = Chaos(Path(folder), LIBRARIES[arguments.library], arguments.ranks, arguments.seed)
        different = chaos.run(cases, arguments.kills)
    print(*(f"{what}: {count}" for what, count in chaos.tally.items()), sep="\n")
    print(f"{len(cases) - len(different)} of {len(cases)} runs equal unbroken ones; none hung")
    sys.exit(f"different: {', '.join(different)}" if different else 0)


if __name__ == "__main__":
    main()
