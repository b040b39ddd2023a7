"""The estimators as scikit-learn's users meet them."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from mpitrain.errors import InputError
from mpitrain.trees import DirectionalBoostingClassifier, DirectionalBoostingRegressor
from mpitrain.tune import StepwiseSearchCV
from tests.trees.tables import CLASSIFIERS, ESTIMATORS, fingerprint, loans, output, target_for


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_scikit_learns_checks_pass_with_no_exception(kind):
    results = check_estimator(kind(20), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize("meaning", [{}, {"directed_class": 1}, {"class_order": [0, 1, 2]}])
def test_three_classes(kind, meaning):
    x, y = load_iris(return_X_y=True)
    model = kind(20, random_state=0, **meaning)
    assert cross_val_score(model, x, y, cv=3).mean() > 0.9
    probabilities = model.fit(x, y).predict_proba(x)
    assert probabilities.min() >= 0
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert model.directions_.shape == (4,)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_columns_match_by_name_and_new_categories_count_as_missing(kind):
    x, score = loans()
    model = kind(5).fit(x, target_for(kind, score))
    assert np.array_equal(output(model, x[["region", "debt", "income"]]), output(model, x))
    as_category = x.astype({"region": pd.CategoricalDtype(["west", "south", "north", "east"])})
    assert np.array_equal(output(model, as_category), output(model, x))
    unseen, missing = x.assign(region="mars"), x.assign(region=None)
    assert np.array_equal(output(model, unseen), output(model, missing))


def test_every_kind_of_table_gives_the_same_model():
    x, y = loans()
    codes = x.assign(region=pd.Categorical(x["region"]).codes).replace({"region": {-1: np.nan}})
    model = DirectionalBoostingRegressor(5)
    expected = model.fit(x, y).predict(x)
    for table in (x.convert_dtypes(), x.astype(object), x.to_numpy(), x.to_numpy().tolist()):
        assert np.array_equal(model.fit(table, y).predict(table), expected)
    for declared in (["region"], [2], [False, False, True]):
        model.set_params(categorical_features=declared)
        assert np.array_equal(model.fit(codes, y).predict(codes), expected)


def test_presets_in_a_series_go_by_name():
    presets = pd.Series({"debt": 1, "region": 0, "income": -1})
    model = DirectionalBoostingRegressor(2, directions=presets).fit(*loans())
    assert model.directions_.tolist() == [-1, 1, 0]


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_stepwise_search_tunes_it_on_a_frame(kind):
    x, score = loans()
    grid = {"max_depth": [1, 4], "conflict": ["total_gain", "earliest"]}
    search = StepwiseSearchCV(kind(10, random_state=0), grid, cv=2).fit(x, target_for(kind, score))
    assert search.best_params_["max_depth"] == 4


def test_only_the_commonest_categories_are_kept():
    x = pd.DataFrame({"id": ["common"] * 50 + [f"c{index}" for index in range(400)]})
    model = DirectionalBoostingRegressor(3).fit(x, (x["id"] == "common").astype(float))
    assert len(model.category_orders_["id"]) == 255
    assert model.category_orders_["id"][-1] == "common"


def test_a_very_common_value_does_not_starve_the_rest_of_bins():
    x = np.concatenate([np.zeros(50_000), np.arange(1, 1001)])[:, None]
    model = DirectionalBoostingRegressor(1).fit(x, x[:, 0])
    assert len(model.ensemble_.columns[0].edges) > 240


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_target_does_not_matter(scale):
    x, y = loans()
    model = DirectionalBoostingRegressor(10, min_samples_leaf=10)
    expected = model.fit(x, y).predict(x)
    assert model.fit(x, y * scale).predict(x) / scale == pytest.approx(expected, abs=1e-5)


def test_weights_that_sum_to_one_act_like_no_weights():
    x, y = loans(512)
    model = DirectionalBoostingRegressor(10)
    assert fingerprint(clone(model).fit(x, y, np.full(512, 1 / 512))) == fingerprint(
        model.fit(x, y)
    )


def test_early_stopping_keeps_the_best_round():
    (x, score), (x_val, score_val) = loans(), loans(seed=1)
    model = DirectionalBoostingClassifier(500, learning_rate=0.5, n_iter_no_change=5)
    model.fit(x, score > 0, X_val=x_val, y_val=score_val > 0)
    losses = model.validation_loss_
    assert model.n_estimators_ == losses.argmin() + 1 == len(losses) - 5
    assert log_loss(score_val > 0, model.predict_proba(x_val)) == pytest.approx(losses.min())
    shorter = clone(model).set_params(n_estimators=model.n_estimators_).fit(x, score > 0)
    assert np.array_equal(shorter.predict_proba(x), model.predict_proba(x))


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_early_stopping_forgets_directions_that_only_dropped_trees_used(kind):
    x, y = np.split(np.random.default_rng(0).normal(size=(400, 41)), [40], axis=1)
    model = kind(500, max_depth=1, early_stopping=True, random_state=0)
    model.fit(x, target_for(kind, y.ravel()))
    assert model.n_estimators_ < 500
    assert np.array_equal(model.directions_ != 0, model.feature_importances_ > 0)


def test_a_prediction_is_explained_by_the_leaves_that_it_reaches():
    x, y = loans()
    model = DirectionalBoostingRegressor(8, max_depth=3).fit(x, y)
    whole, first, second = model.explain(), model.explain(x.iloc[0]), model.explain(x.iloc[[1]])
    assert whole["gain"].is_monotonic_decreasing
    assert (first["gain"] <= whole.loc[first.index, "gain"]).all()
    difference = first["contribution"].sum() - second["contribution"].sum()
    assert difference == pytest.approx(np.subtract(*model.predict(x[:2])))
    by_leaf = pd.concat(model.explain_leaf(*pair) for pair in enumerate(model.apply(x[:1])[0]))
    totals = by_leaf.groupby("variable")["gain"].sum()
    assert totals.to_dict() == pytest.approx(first["gain"].to_dict())
    with pytest.raises(InputError, match="no leaf 0 in tree 0"):
        model.explain_leaf(0, 0)


def with_cell(table, value):
    table = table.astype(object)
    table.iloc[(7, 0) if table.ndim == 2 else 7] = value
    return table


BAD_FITS = {
    r"target 'score' is missing \(NaN\) in row 7": lambda x, y: (x, with_cell(y, None)),
    "target 'score' has only one class, '1'": lambda x, y: (x, y * 0 + 1),
    "target 'score' is continuous": lambda x, y: (x, y + 0.5),
    "target 'score' mixes": lambda x, y: (x, with_cell(y, "yes")),
    "column 'income' should hold numbers, but row 7 has 'n.k.'": (
        lambda x, y: (with_cell(x, "n.k."), y)
    ),
    "column 'day' should hold numbers": lambda x, y: (x.assign(day=pd.Timestamp(0)), y),
    "column 'day' holds neither": lambda x, y: (x.assign(day=pd.Timestamp(0).date()), y),
    "2 columns are called 'debt'": lambda x, y: (x.rename(columns={"income": "debt"}), y),
    "weights in 'sample_weight' must be": lambda x, y: (x, y, -np.ones(len(y))),
}


@pytest.mark.parametrize("message", BAD_FITS)
def test_a_bad_table_gets_a_message_that_names_the_column(message):
    x, score = loans()
    with pytest.raises(InputError, match=message):
        DirectionalBoostingClassifier(2).fit(*BAD_FITS[message](x, (score > 0).astype(int)))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"max_depth": 0}, "max_depth should be greater than or equal to 1"),
        ({"conflict": "loudest"}, "conflict should be 'total_gain'"),
        ({"directions": {"incme": 1}}, "did you mean income"),
        ({"directions": {"income": 2}}, "direction of 'income' must be"),
        ({"directions": {"region": 1}}, "'region' holds categories"),
        ({"directions": {"region": ["north", "south"]}}, "leaves out 'east'"),
        ({"directions": [1]}, "1 entries for 3 columns"),
        ({"class_order": [True]}, "each class of 'score' once"),
        ({"directed_class": "maybe"}, "'maybe' is not a class"),
    ],
)
def test_a_bad_parameter_is_named(parameters, message):
    x, score = loans()
    with pytest.raises(InputError, match=message):
        DirectionalBoostingClassifier(2, **parameters).fit(x, score > 0)


def test_columns_that_differ_at_prediction_are_named():
    x, y = loans()
    model = DirectionalBoostingRegressor(2).fit(x, y)
    with pytest.raises(InputError, match="missing: 'debt'; not seen in training: 'loan'"):
        model.predict(x.rename(columns={"debt": "loan"}))
    with pytest.raises(InputError, match="column 'income' should hold numbers"):
        model.predict(with_cell(x, "plenty"))


def test_no_mpi_library_is_needed():
    script = (
        "import sys; sys.modules['mpi4py'] = None\n"
        "from mpitrain.trees import DirectionalForestRegressor as Forest\n"
        "print(Forest(9).fit([[0], [1]] * 9, [0, 1] * 9).directions_)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1]\n"
