"""Whole runs on a GPU, on real MPI processes."""

import shutil

import pytest

from harness.jobs import metrics, sets, summary

ON_GPU = ("train.device=cuda", "model.width=32")
# Counts what happens from the start of the first step to the end of the last.
COUNT_WAITS = """
import sys
from emulated_gpu.streams import counts
from mpitrain.cli import main
from mpitrain.training.replica import Replica

seen, step = [], Replica.step

def counted(replica):
    seen.append(counts.copy())
    rate = step(replica)
    seen.append(counts.copy())
    return rate

Replica.step = counted
assert main(sys.argv[1:]) == 0
during = seen[-1] - seen[0]
print(f"{during['graph launches']} graphs, {during['waits']} waits")
"""
# Checks, as each step begins, the copy of the parameters that it will multiply by.
CHECK_WEIGHTS = """
import sys
import numpy as np
from mpitrain.cli import main
from mpitrain.training.learner import Learner

checked, step = [], Learner.step

def checking(learner, *arguments):
    ops, parameters = learner.ops, learner.model.parameters
    rounded = ops.to_host(parameters.values).astype(ops.dtype).astype(np.float32)
    checked.append(np.array_equal(ops.to_host(parameters.weights), rounded))
    return step(learner, *arguments)

Learner.step = checking
assert main(sys.argv[1:]) == 0
assert len(checked) > 3 and all(checked), checked
"""


def test_rounds_in_a_users_own_loop(backend, mpi):
    arguments = ("-m", "mpi4py", "-rc", "initialize=False", "-m", "tests.cuda.own_loop")
    assert mpi.python(2, *arguments, env=backend.env).stdout.count("checked") == 2


def test_a_deterministic_run_resumes_bit_for_bit(backend, mpi, tiny):
    keys = ("train.deterministic=true", "train.steps=24", "checkpoint.every_steps=14")
    out = tiny.parent / "run"
    command = ("train", tiny, "--out", out, *sets(*ON_GPU, *keys, "train.accumulate=2"))
    assert "2 ranks on GPU 0" in mpi.mpitrain(2, *command, env=backend.env).stderr
    unbroken = summary(out)
    assert unbroken["device"] == "cuda" and unbroken["val_loss"] < 4 < metrics(out)[0]["loss"]

    (out / "summary.json").unlink()
    shutil.rmtree(max((out / "checkpoints").iterdir()))
    assert "resuming from step 14" in mpi.mpitrain(2, *command, env=backend.env).stderr
    assert summary(out)["params_sha256"] == unbroken["params_sha256"]


@pytest.mark.parametrize(
    "keys",
    [
        ("outer.period=4", "outer.fragments=2", "outer.speeds=[1, 0.5]", "inner.kind=muon"),
        pytest.param(("outer.kind=sync", "inner.kind=sgd"), marks=pytest.mark.slow),
        pytest.param(("outer.kind=diloco", "outer.period=3"), marks=pytest.mark.slow),
    ],
)
def test_no_step_reads_stale_weights(backend, mpi, tiny, keys):
    keys += ("train.steps=14", "train.validate_every=5", "data.validation_tokens=64")
    out = tiny.parent / "run"
    command = ("train", tiny, "--out", out, *sets(*ON_GPU, *keys, "checkpoint.every_steps=9"))
    mpi.python(2, "-c", CHECK_WEIGHTS, *command, env=backend.env)
    (out / "summary.json").unlink()
    shutil.rmtree(max((out / "checkpoints").iterdir()))
    assert "from step 9" in mpi.python(2, "-c", CHECK_WEIGHTS, *command, env=backend.env).stderr


@pytest.mark.slow
@pytest.mark.parametrize("rule", [("outer.kind=sync",), ("outer.wire=int4",), ("outer.kind=co2",)])
def test_a_run_learns_what_it_does_on_the_cpu(backend, mpi, tiny, rule):
    losses = []
    for device in ("cuda", "cpu"):
        keys = sets(*ON_GPU, *rule, f"train.device={device}")
        mpi.mpitrain(2, "train", tiny, "--out", tiny.parent / device, *keys, env=backend.env)
        losses.append(summary(tiny.parent / device)["val_loss"])
    assert losses[0] == pytest.approx(losses[1], abs=0.02)


@pytest.mark.parametrize("backend", [pytest.param("real", marks=pytest.mark.gpu)], indirect=True)
def test_the_quickstart(backend, mpi, tmp_path):
    for device in ("cuda", "cpu"):
        keys = sets(f"train.device={device}", "train.threads=1")
        mpi.mpitrain(None, "train", "quickstart", "-n", 2, "--out", tmp_path / device, *keys)
    on_gpu, on_cpu = summary(tmp_path / "cuda"), summary(tmp_path / "cpu")
    assert on_gpu["device"] == "cuda" and on_gpu["val_loss"] < on_cpu["val_loss"] + 0.02


@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
def test_steps_and_rounds_never_leave_the_device_idle(backend, mpi, tiny):
    keys = sets(*ON_GPU, "outer.wire=int8", "checkpoint.snapshots=false")
    result = mpi.python(
        2, "-c", COUNT_WAITS, "train", tiny, *keys, env=backend.env, cwd=tiny.parent
    )
    assert result.stdout.count("40 graphs, 0 waits") == 2, result.stdout
