"""The stepwise search as a scikit-learn estimator."""

import warnings
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV
from sklearn.model_selection._search import BaseSearchCV
from sklearn.utils import Tags, check_random_state, get_tags, indexable
from sklearn.utils._param_validation import HasMethods, Interval, Options, StrOptions

from mpitrain.tune.grids import Identities, read_grids
from mpitrain.tune.results import Results
from mpitrain.tune.search import Outcome, Setting, StepwiseSearch, count_folds
from mpitrain.tune.splitters import SameSplits, fresh_folds


class StepwiseSearchCV(BaseSearchCV):
    """Like `GridSearchCV`, but tunes one hyperparameter at a time, in `param_grid`'s order.

    Each starts at the estimator's own value if that is a candidate, and else at the middle one.

    Parameters
    ----------
    estimator, param_grid, scoring, n_jobs, refit, cv, verbose, pre_dispatch, error_score, \
return_train_score
        As in `GridSearchCV`. Of several metrics, `refit`'s guides the search, or else the first.
    repeat : bool
        Go through the hyperparameters again until none changes.
    folds : int, "parameters", splitter or None
        The fresh folds that measure the winner: how many, as many as there are hyperparameters,
        or 0 for none. None means five, or as many as the data allows, or none if `cv` keeps an
        order that shuffling would break.
    random_state : int, RandomState or None
        Draws those folds.

    Attributes
    ----------
    Those of `GridSearchCV`, where `cv_results_` has a row for each setting tried, and:

    stages_ : list of Stage
        Each hyperparameter's trials and winner, in order.
    fold_scores_ : ndarray or None
        The winner's scores on the fresh folds. They flatter it less than `best_score_` does.
    """

    _parameter_constraints: ClassVar[dict] = {
        **GridSearchCV._parameter_constraints,
        "repeat": ["boolean"],
        "folds": [
            Interval(Integral, 2, None, closed="left"),
            Options(Integral, {0}),
            StrOptions({"parameters"}),
            HasMethods(["split", "get_n_splits"]),
            None,
        ],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: bool | str | Callable[[dict], int] = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        repeat: bool = False,
        folds: Any = None,
        random_state: Any = 0,
    ) -> None:
        super().__init__(
            estimator,
            scoring=scoring,
            n_jobs=n_jobs,
            refit=refit,
            cv=cv,
            verbose=verbose,
            pre_dispatch=pre_dispatch,
            error_score=error_score,
            return_train_score=return_train_score,
        )
        self.param_grid = param_grid
        self.repeat = repeat
        self.folds = folds
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Search, refit the winner, and measure it on fresh folds."""
        self._validate_params()
        if y is None and get_tags(self).target_tags.required:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        X, y = indexable(X, y)
        self._grids = read_grids(self.estimator, self.param_grid)
        self._results = Results(self.refit, self.error_score)
        try:
            folds = self._fresh_folds(X, y, params.get("groups"))
            super().fit(X, y, **params)
            self.fold_scores_ = folds and self._measure_winner(folds, X, y, params)
        finally:
            del self._grids, self._results
        return self

    def __sklearn_tags__(self) -> Tags:
        tags, wrapped = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.target_tags = wrapped.target_tags
        tags.input_tags.allow_nan = wrapped.input_tags.allow_nan
        return tags

    def _run_search(self, evaluate_candidates: Callable[..., dict]) -> None:
        # Given as pairs of indices, the splits are fixed already.
        cv = None if isinstance(self.cv, Iterable) else SameSplits(self.cv, is_classifier(self))

        def evaluate(settings: list[Setting]) -> list[Outcome]:
            try:
                evaluate_candidates(settings, cv)
            except ValueError as error:
                # scikit-learn gives up on a batch that fails whole, though the stage may not have.
                if not (self._results.fits and "fits failed" in str(error)):
                    raise
                warnings.warn(str(error), FitFailedWarning, stacklevel=2)
                self._results.add_failures(settings, str(error))
                self._results.tabulate(super(StepwiseSearchCV, self)._format_results)
            return self._results.outcomes(len(settings))

        identify = Identities()
        search = StepwiseSearch(evaluate, identify, higher_is_better=True)
        self.stages_, finalists = [], []
        for candidates, start in self._grids:
            stages = list(search.stages(candidates, start, self.repeat))
            self.stages_ += stages
            finalists.append(stages[-1].best.setting if stages and stages[-1].best else start)
        if (winner := search.best(search.trials(finalists))) is None:
            raise ValueError("the estimator has no finite score")
        self._results.winner = list(map(identify, self._results.settings)).index(
            identify(winner.setting)
        )

    def _format_results(
        self, settings: list[Setting], n_splits: int, fits: list[dict], more_results: Any = None
    ) -> dict[str, Any]:
        self._results.add_new(settings, fits, n_splits)
        return self._results.tabulate(super()._format_results)

    def _select_best_index(self, refit: Any, refit_metric: str, results: dict) -> int:
        if callable(refit):
            self._results.winner = super()._select_best_index(refit, refit_metric, results)
        return self._results.winner

    def _fresh_folds(self, X: Any, y: Any, groups: Any) -> Any:
        if self.folds == 0:
            return None
        if hasattr(self.folds, "split") and not isinstance(self.folds, str):
            next(iter(self.folds.split(X, y, groups)))  # a splitter checks the data as it starts
            return self.folds
        keys = {key for grid in self._grids for key in grid.candidates}
        count = self.folds and count_folds(self.folds, len(keys))
        # Not `random_state` itself: `cv` may have the same one, and would give the same folds.
        seed = check_random_state(self.random_state).randint(2**31)
        return fresh_folds(count, self.cv, X, y, groups, is_classifier(self), seed)

    def _measure_winner(self, folds: Any, X: Any, y: Any, params: dict[str, Any]) -> np.ndarray:
        """By a grid of one point, so that weights and metadata are routed as in the search."""
        winner = self._results.settings[self._results.winner]
        shared = ("scoring", "n_jobs", "verbose", "pre_dispatch", "error_score")
        point = GridSearchCV(
            self.estimator,
            {key: [value] for key, value in winner.items()},
            cv=folds,
            refit=False,
            **{name: getattr(self, name) for name in shared},
        ).fit(X, y, **params)
        columns = (f"split{n}_test_{self._results.metric}" for n in range(point.n_splits_))
        return np.array([point.cv_results_[column][0] for column in columns])
