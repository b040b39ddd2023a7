"""A classifier with one hidden layer: yours to change. It runs on NumPy and on CuPy."""

import math
from typing import Any


class Net:
    # `data`, `xp` and `random` come from mpitrain, and `width` from the job's [model] table.
    def __init__(self, data: Any, xp: Any, random: Any, width: int = 64) -> None:
        inputs = math.prod(data.shape)
        start = {
            "hidden": random.normal(0, math.sqrt(2 / inputs), (inputs, width)),
            "bias": random.normal(0, 0.01, width),
            "head": random.normal(0, 0.01, (width, data.classes)),
        }
        self.xp = xp
        self.params = {name: xp.asarray(value, xp.float32) for name, value in start.items()}
        self.buffers = {"mean": xp.asarray(data.mean), "deviation": xp.asarray(data.deviation)}
        self.roles = {"head": "table"}  # Muon suits only the matrices before the last

    def forward(self, inputs: Any) -> tuple[Any, Any, Any]:
        xp, p = self.xp, self.params
        x = ((inputs - self.buffers["mean"]) / self.buffers["deviation"]).reshape(len(inputs), -1)
        hidden = xp.maximum(x @ p["hidden"] + p["bias"], 0)
        logits = hidden @ p["head"]
        logits -= logits.max(axis=1, keepdims=True)
        return x, hidden, logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))

    def loss_and_grad(self, batch: Any) -> Any:
        """Set `grads`, and return the mean loss."""
        x, hidden, log_p = self.forward(batch.inputs)
        right = self.xp.arange(len(x)), batch.targets
        dlogits = self.xp.exp(log_p)
        dlogits[right] -= 1
        dlogits /= len(x)
        dhidden = (dlogits @ self.params["head"].T) * (hidden > 0)
        self.grads = {
            "hidden": x.T @ dhidden,
            "bias": dhidden.sum(axis=0),
            "head": hidden.T @ dlogits,
        }
        return -log_p[right].mean()

    def evaluate(self, batch: Any) -> dict[str, Any]:
        """Means over the batch: the loss, and whatever else you want reported."""
        x, _, log_p = self.forward(batch.inputs)
        return {
            "loss": -log_p[self.xp.arange(len(x)), batch.targets].mean(),
            "accuracy": (log_p.argmax(axis=1) == batch.targets).mean(),
        }
