"""Made-up tables for the tests."""

import numpy as np
import pandas as pd

from mpitrain import trees

CLASSIFIERS = [trees.DirectionalBoostingClassifier, trees.DirectionalForestClassifier]
REGRESSORS = [trees.DirectionalBoostingRegressor, trees.DirectionalForestRegressor]
ESTIMATORS = CLASSIFIERS + REGRESSORS


def loans(rows=600, seed=0):
    """Inputs with gaps and a category, and a score that rises with income and falls with debt."""
    random = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "income": random.normal(50, 10, rows).round(2),
            "debt": random.integers(0, 30, rows).astype(float),
            "region": random.choice(["north", "south", "east", "west"], rows),
        }
    )
    by_region = x["region"].map({"north": 0, "south": 3, "east": -3, "west": 1.5})
    score = (x["income"] - 50) / 4 - (x["debt"] - 15) / 4 + by_region + random.normal(size=rows)
    x.loc[random.random(rows) < 0.1, "debt"] = np.nan
    x.loc[random.random(rows) < 0.05, "region"] = None
    return x, score.rename("score")


def target_for(kind, score):
    return (score > 0).astype(int) if kind in CLASSIFIERS else score


def output(model, x):
    return getattr(model, "predict_proba", model.predict)(x)


def fingerprint(model):
    """Every bit of the trees and of the direction table."""
    ensemble = model.ensemble_
    arrays = [*(each.nodes for each in ensemble.trees), ensemble.table.entries, ensemble.bases]
    return b"".join(array.tobytes() for array in [*arrays, model.validation_loss_])


def one_tree(kind=trees.DirectionalForestRegressor, **parameters):
    """A single tree that sees every row and column."""
    return kind(1, **{"bootstrap": False, "max_features": None, "min_support": 0} | parameters)
