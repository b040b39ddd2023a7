"""Plain array code in a user's rule, wire, optimizer and model, on a GPU."""

import numpy as np
import pytest

from harness.jobs import sets, summary

CODE = """
from mpitrain.inner import Optimizer
from mpitrain.outer import Rule, State, Wire

class Swap(Rule):
    def initial_state(self):
        return State(start=self.snapshot(), progress=self.zeros(), rounds=0)
    def send(self):
        self.state.progress, self.state.start = self.x - self.state.start, self.x
        self.state.rounds += 1
        self.reducer.start(self.state.progress)
    def land(self, mean):
        change = (mean - self.state.progress) * (1 - 0.5**self.state.rounds)
        self.x += change
        self.state.start += change

class Signs(Wire):
    def encode(self, values, xp):
        return values > 0, abs(values).mean(axis=1)
    def decode(self, codes, xp):
        return (2 * codes[0].astype(xp.float32) - 1) * codes[1].reshape(-1, 1)

class Plain(Optimizer):
    defaults = {"lr": 0.5}
    def apply(self):
        self.x -= self.rate * self.grad
"""
SHRINKING_MODEL = """
from mpitrain.models.mlp import MLP, MLPConfig

class Shrinking(MLP):
    uses_only_ops = False
    def begin_step(self, seed, step, rank):
        self.params[...] *= 0.9
    def features(self, x, training):
        values, weights = map(self.ops.to_host, (self.params, self.parameters.weights))
        assert (abs(weights - values) <= abs(values) / 128).all()
        return super().features(x, training)

def make(ops, data, batch):
    return Shrinking(MLPConfig(kind="mlp", widths=[16]), ops, data, batch)
"""


@pytest.mark.slow
def test_a_run_with_all_three_learns_what_it_does_on_the_cpu(backend, mpi, tiny):
    """A recorded update would keep the rate of the step that it was recorded at."""
    (code := tiny.with_name("own.py")).write_text(CODE)
    keys = [f"outer.kind={code}:Swap", f"outer.wire={code}:Signs", f"inner.kind={code}:Plain"]
    keys += ["model.width=32", "train.steps=14", "data.validation_tokens=256"]
    losses = []
    for device in ("cuda", "cpu"):
        out, overrides = tiny.parent / device, sets(*keys, f"train.device={device}")
        mpi.mpitrain(2, "train", tiny, "--out", out, *overrides, env=backend.env)
        losses.append(summary(out)["val_loss"])
    assert losses[0] == pytest.approx(losses[1], abs=0.03) and losses[0] < 4.8


@pytest.mark.slow
def test_a_model_that_changes_its_parameters_multiplies_by_the_new_ones(backend, mpi, tmp_path):
    (code := tmp_path / "own.py").write_text(SHRINKING_MODEL)
    np.savez(data := tmp_path / "data.npz", x=np.eye(40, 8), y=np.arange(40) % 2)
    (job := tmp_path / "job.toml").write_text(f'model.kind = "{code}:make"\ndata.path = "{data}"')
    keys = sets("train.device=cuda", "train.steps=4", "train.batch=8")
    mpi.mpitrain(1, "train", job, "--out", tmp_path / "run", *keys, env=backend.env)
