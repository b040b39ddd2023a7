"""Starting, training, saving, resuming and `Rounds`, as users call them, on 2 ranks.

Each model has about ten times the parameters of the one before, to show how the costs grow.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import table
from mpitrain.comm.launch import launcher

# Layers, heads and width, and how many steps to time.
MODELS = [((2, 2, 64), 240), ((3, 3, 180), 48), ((6, 6, 408), 12)]

ROUNDS = """
import sys, time, numpy as np, mpitrain
params = np.ones(int(sys.argv[1]), np.float32)
rounds, times = mpitrain.Rounds(params, period=1), []
for _ in range(9):
    start = time.perf_counter()
    rounds.step()
    times.append(time.perf_counter() - start)
rounds.finish()
if rounds.world.rank == 0:
    print(np.median(times))
"""


def mpitrain(*arguments):
    """Seconds until the command says that it is about to step (or ends), and its peak bytes."""
    start, ready = time.perf_counter(), None
    command = [sys.executable, "-m", "mpitrain", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    for line in process.stderr:
        if b" on the CPU" in line:
            ready = time.perf_counter()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return (ready or time.perf_counter()) - start, usage.ru_maxrss * 1024


def train(out, shape, steps):
    keys = dict(zip(("model.layers", "model.heads", "model.width"), shape, strict=True))
    keys |= {"train.steps": steps, "train.device": "cpu", "data.validation_tokens": 1}
    overrides = [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
    seconds, peak = mpitrain("train", "quickstart", "-n", 2, "--out", out, *overrides)
    return seconds, peak, json.loads((out / "summary.json").read_text())


def round_seconds(size):
    command, environment = launcher(2)
    command += [sys.executable, "-c", ROUNDS, str(size)]
    return float(subprocess.check_output(command, env=environment))


def row(folder, shape, steps):
    layers, _, width = shape
    size, out = 12 * layers * width**2 + 256 * width, folder / str(width)
    start, peak, summary = train(out, shape, steps)
    resume, _, _ = train(out, shape, steps + 1)
    return [
        f"{size / 1e6:.2f} million",
        f"{start:.2f}",
        f"{1e3 * summary['train_seconds'] / steps:.3g}",
        f"{1e3 * summary['checkpoint_seconds']:.0f}",
        f"{resume:.2f}",
        f"{peak / 1e6:.0f}",
        f"{1e3 * round_seconds(size):.2g}",
    ]


def main():
    header = (
        "Parameters | To the first step, s | A step, ms | Saving, ms | To a resumed step, s"
        " | Peak MB a rank | A bare round of `Rounds`, ms"
    )
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch, "fills the caches"), MODELS[0][0], 1)
        table(header, (row(Path(scratch), *model) for model in MODELS))
    print(f"\n`mpitrain --help` takes {min(mpitrain('--help')[0] for _ in range(3)):.2f} s.")


if __name__ == "__main__":
    main()
