"""Reads an estimator's `param_grid`: the candidates, where to start, and which are alike."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import ParameterGrid

from mpitrain.tune.search import Setting


class Grid(NamedTuple):
    candidates: dict[str, list[Any]]
    start: Setting


def read_grids(estimator: Any, param_grid: Mapping | Sequence[Mapping]) -> list[Grid]:
    """Refuses what `GridSearchCV` would, but before anything is fitted."""
    defaults, grids = estimator.get_params(), []
    for given in ParameterGrid(param_grid).param_grid:
        candidates = {key: list(values) for key, values in given.items()}
        start = {key: _start(key, values, defaults) for key, values in candidates.items()}
        clone(estimator).set_params(**clone(start, safe=False))  # which knows its own keys
        grids.append(Grid(candidates, start))
    if not grids:
        raise ValueError("param_grid is an empty list: there is nothing to search")
    return grids


class Identities:
    """Tells settings apart, though their values may be arrays, dicts or estimators."""

    def __init__(self) -> None:
        self._seen: dict[str, list[Any]] = {}

    def __call__(self, setting: Setting) -> frozenset[tuple[str, int]]:
        return frozenset((key, self._number(key, value)) for key, value in setting.items())

    def _number(self, key: str, value: Any) -> int:
        seen = self._seen.setdefault(key, [])
        for number, other in enumerate(seen):
            if _same(value, other):
                return number
        seen.append(value)
        return len(seen) - 1


def _start(key: str, values: list[Any], defaults: dict[str, Any]) -> Any:
    if key in defaults:
        # An exact match comes first: max_features=1 is one column, and 1.0 is all of them.
        for matches in (_same, _alike):
            for value in values:
                if matches(value, defaults[key]):
                    return value
    return values[len(values) // 2]


def _same(one: Any, other: Any) -> bool:
    one, other = (v.item() if isinstance(v, np.generic) else v for v in (one, other))
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    return one is other or (one == other) is True


def _alike(one: Any, other: Any) -> bool:
    """Estimators with equal parameters, or numbers as near as `np.logspace` gets to round ones."""
    if type(one) is type(other) and isinstance(one, BaseEstimator):
        return _same(one.get_params(deep=False), other.get_params(deep=False))
    numbers = isinstance(one, Real) and isinstance(other, Real)
    return numbers and bool(np.isclose(float(one), float(other), rtol=1e-9, atol=0))
