"""The optimizers that take each rank's local steps."""

from mpitrain.inner.adamw import AdamW
from mpitrain.inner.base import InnerConfig, Optimizer
from mpitrain.inner.muon import Muon
from mpitrain.inner.sgd import SGD

__all__ = ["OPTIMIZERS", "InnerConfig", "Optimizer"]

OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "muon": Muon, "sgd": SGD}
