"""Random forests and boosted trees that discover each variable's direction, and then keep it."""

from mpitrain.trees.estimators import (
    DirectionalBoostingClassifier,
    DirectionalBoostingRegressor,
    DirectionalForestClassifier,
    DirectionalForestRegressor,
    load,
)

__all__ = [
    "DirectionalBoostingClassifier",
    "DirectionalBoostingRegressor",
    "DirectionalForestClassifier",
    "DirectionalForestRegressor",
    "load",
]
