"""A linear classifier that can be told to misbehave, and a job that trains it."""

import os
import signal
from pathlib import Path

import numpy as np

JOB = """
[model]
kind = "{kind}"
[data]
path = "blobs.npz"
[train]
steps = 12
batch = 8
device = "cpu"
threads = 1
[inner]
kind = "sgd"
warmup = 0
[outer]
period = 4
"""


def write_job(folder, tune):
    random = np.random.default_rng(0)
    y = random.integers(3, size=300)
    np.savez(folder / "blobs.npz", x=np.eye(3)[y] + random.normal(0, 0.5, (300, 3)), y=y)
    (folder / "toy.toml").write_text(JOB.format(kind=f"{__file__}:Linear") + f"[tune]\n{tune}")
    return folder / "toy.toml"


class Linear:
    """At its 8th batch, a `fault` strikes the odd ranks. A signal needs `fuse`, and burns it."""

    def __init__(self, data, fault="", fuse="", unused=0):
        self.params = np.zeros((*data.shape, data.classes))
        self.grads = np.zeros_like(self.params)
        self._fault, self._fuse, self._batches = fault, Path(fuse), 0

    def loss_and_grad(self, batch):
        self._batches += 1
        if self._fault and self._batches == 8:
            self._misbehave()
        loss, self.grads = self._loss_and_grad(batch)
        return loss

    def evaluate(self, batch):
        right = (batch.inputs @ self.params).argmax(axis=1) == batch.targets
        return {"loss": self._loss_and_grad(batch)[0], "accuracy": right.mean()}

    def _loss_and_grad(self, batch):
        logits = batch.inputs @ self.params
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances, truth = odds / odds.sum(axis=1, keepdims=True), np.eye(3)[batch.targets]
        loss = -np.log((chances * truth).sum(axis=1)).mean()
        return loss, batch.inputs.T @ (chances - truth) / len(truth)

    def _misbehave(self):
        from mpitrain.comm.world import everyone

        if self._fault == "diverge":
            self.params[...] = np.nan
        elif self._fault == "raise" and everyone().rank % 2:
            raise KeyError("only here")
        elif self._fault.startswith("SIG"):
            try:
                self._fuse.unlink()
            except FileNotFoundError:
                return
            os.kill(os.getpid(), signal.Signals[self._fault])
