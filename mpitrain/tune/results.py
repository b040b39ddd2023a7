"""Collects the fits of an estimator's search, stage after stage, into one `cv_results_`."""

from collections.abc import Callable
from typing import Any

from mpitrain.tune.search import Outcome, Setting


class Results:
    """Besides the batches that scikit-learn keeps, it has those in which every fit failed."""

    def __init__(self, refit: Any, error_score: float | str) -> None:
        self._refit, self._error_score = refit, error_score
        self.settings: list[Setting] = []
        # scikit-learn's record of each fit: all the splits of one setting, then of the next.
        self.fits: list[dict[str, Any]] = []
        self.winner = 0
        self._splits = self._kept = 0
        # Changed in place, since scikit-learn holds on to it across a batch that fails.
        self._table: dict[str, Any] = {}

    @property
    def metric(self) -> str:
        """The name of the score that guides the search."""
        columns = (name for name in self._table if name.startswith("mean_test_"))
        names = [name.removeprefix("mean_test_") for name in columns]
        return self._refit if self._refit in names else names[0]

    def add_new(self, settings: list[Setting], fits: list[dict[str, Any]], splits: int) -> None:
        """Take what scikit-learn's own lists have gained since the last call."""
        self.settings += settings[self._kept :]
        self.fits += fits[self._kept * splits :]
        self._kept, self._splits = len(settings), splits

    def add_failures(self, settings: list[Setting], error: str) -> None:
        scores = self.fits[0]["test_scores"]
        several = isinstance(scores, dict)
        lost = dict.fromkeys(scores, self._error_score) if several else self._error_score
        fit = {"test_scores": lost, "train_scores": lost, "fit_time": 0.0, "score_time": 0.0}
        self.settings += settings
        self.fits += [self.fits[0] | fit | {"fit_error": error}] * (len(settings) * self._splits)

    def tabulate(self, format_results: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        self._table.update(format_results(self.settings, self._splits, self.fits))
        return self._table

    def outcomes(self, count: int) -> list[Outcome]:
        """Those of the last `count` settings."""
        return [self._outcome(row) for row in range(len(self.settings))[-count:]]

    def _outcome(self, row: int) -> Outcome:
        for fit in self.fits[row * self._splits : (row + 1) * self._splits]:
            if traceback := fit["fit_error"]:
                return Outcome(error=traceback.strip().splitlines()[-1])
        return Outcome.scored(self._table[f"mean_test_{self.metric}"][row])
