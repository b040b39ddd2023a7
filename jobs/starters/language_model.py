"""Predicts each token from the one before: yours to change. It runs on NumPy and on CuPy."""

from typing import Any


class Net:
    # `data`, `xp` and `random` come from mpitrain, and `width` from the job's [model] table.
    def __init__(self, data: Any, xp: Any, random: Any, width: int = 64) -> None:
        start = {
            "tokens": random.normal(0, 0.5, (data.classes, width)),
            "head": random.normal(0, 0.02, (width, data.classes)),
        }
        self.xp = xp
        self.params = {name: xp.asarray(value, xp.float32) for name, value in start.items()}
        self.roles = {"tokens": "table", "head": "table"}  # Muon suits only matrices between them

    def loss_and_grad(self, batch: Any) -> Any:
        """Set `grads`, and return the mean loss. Inputs and targets are [batch, context] tokens."""
        xp, p = self.xp, self.params
        tokens, targets = batch.inputs.ravel(), batch.targets.ravel()
        hidden = xp.tanh(p["tokens"][tokens])
        logits = hidden @ p["head"]
        logits -= logits.max(axis=1, keepdims=True)
        log_p = logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))

        right = xp.arange(len(tokens)), targets
        dlogits = xp.exp(log_p)
        dlogits[right] -= 1
        dlogits /= len(tokens)
        self.grads = {"tokens": xp.zeros_like(p["tokens"]), "head": hidden.T @ dlogits}
        xp.add.at(self.grads["tokens"], tokens, (dlogits @ p["head"].T) * (1 - hidden**2))
        return -log_p[right].mean()
