"""The direction table and its conflicts, on tables small enough to work out."""

import itertools

import numpy as np
import pandas as pd
import pytest

from mpitrain.trees import DirectionalBoostingRegressor
from tests.trees.tables import ESTIMATORS, loans, one_tree, target_for

GROUPS = {"a": "free", "b": "free"}


def four_nodes(nodes):
    """`a` and `b` make the four nodes of the third level, which are given as (rows, step).

    In each, x is 1 on half the rows, where it adds `step` to y. So a split on x has the sign of
    `step`, a plain gain of step²/4 and a weighted gain in proportion to rows·step².
    """
    rows = [
        (a, b, x, 1000 * a + 100 * b + step * (x - 0.5))
        for (a, b), (count, step) in zip(itertools.product([0, 1], [0, 1]), nodes, strict=True)
        for x in [0, 1] * (count // 2)
    ]
    table = pd.DataFrame(rows, columns=["a", "b", "x", "y"])
    return table, table.pop("y")


def grow(x, y, **parameters):
    return one_tree(max_depth=3, directions=GROUPS, **parameters).fit(x, y)


# On each table its own rule picks +1 and the five others pick -1. Ties go to the first node.
TABLES = {
    # Gains: 180 + 180 against 240 + 2. But the best is 240, and the rows are 40 against 62.
    "total_gain": [(60, -2), (2, -1), (20, +3), (20, +3)],
    # Gains: 250 against three of 180, from nodes that are larger.
    "best_gain": [(20, -3), (20, -3), (20, -3), (10, +5)],
    # Rows: 40 against three of 30, whose gains of 120 each beat 40.
    "largest_node": [(30, -2), (30, -2), (30, -2), (40, +1)],
    # Rows: 30 + 30 against 40 + 2. But the largest is 40, and the gains are 60 against 362.
    "total_rows": [(40, -3), (2, -1), (30, +1), (30, +1)],
    # The first node is the smallest and the weakest, and is alone.
    "earliest": [(10, +1), (20, -2), (20, -2), (20, -2)],
    # Three small, weak nodes against one large, strong one.
    "most_nodes": [(100, -3), (10, +1), (10, +1), (10, +1)],
}


@pytest.mark.parametrize("rule", TABLES)
def test_each_conflict_rule_picks_its_own_winner(rule):
    x, y = four_nodes(TABLES[rule])
    picked = {each: grow(x, y, conflict=each).directions_[2] for each in TABLES}
    assert picked == {each: +1 if each == rule else -1 for each in TABLES}


@pytest.mark.parametrize("rule", ["total_gain", "best_gain"])
def test_plain_gain_ignores_how_many_rows_a_node_has(rule):
    # Weighted: 36 against three of 100. Plain: 9 against three of 1.
    x, y = four_nodes([(100, -1), (100, -1), (100, -1), (4, +3)])
    assert grow(x, y, conflict=rule).directions_[2] == -1
    assert grow(x, y, conflict=rule, weighted_gain=False).directions_[2] == +1


def test_an_entry_holds_the_winners_rows_and_their_weighted_gain():
    x, y = four_nodes(TABLES["total_gain"])
    entry = grow(x, y).explain().loc["x"]
    assert (entry["direction"], entry["splits"], entry["decided_on_rows"]) == ("+1", 2, 40)
    assert entry["gain"] == pytest.approx(2 * (20 / 102) * 3**2 / 4, rel=1e-5)


def test_a_loser_chooses_again_or_else_becomes_a_leaf():
    x, y = four_nodes([(40, +4), (40, +4), (40, -2), (40, -2)])
    x["z"] = np.tile([0, 0, 1, 1], 40)
    y += 0.5 * x["z"] * ((x["a"] == 1) & (x["b"] == 0))
    losers = pd.DataFrame(itertools.product([1], [0, 1], [0, 1], [0, 1]), columns=x.columns)
    expected = [1000, 1000.5, 1000, 1000.5, 1100, 1100, 1100, 1100]
    assert grow(x, y).predict(losers) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("support", "direction"), [(0, +1), (11, -1), (0.2, -1), (31, 0)])
def test_a_node_below_the_minimum_support_cannot_fix_a_direction(support, direction):
    x, y = four_nodes([(10, +9), (30, -1), (30, -1), (30, -1)])
    assert grow(x, y, min_support=support).directions_[2] == direction


def test_an_entry_outlasts_the_tree_that_made_it():
    x = np.linspace(0, 1, 200)[:, None]
    y = np.where(x[:, 0] < 0.8, x[:, 0], 0.5)  # later trees would like to bring the end down
    model = DirectionalBoostingRegressor(200, max_depth=1).fit(x, y)
    assert model.directions_.tolist() == [1]
    assert (np.diff(model.predict(x)) >= 0).all()


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_true_signs_and_the_order_of_categories_are_discovered(kind):
    x, score = loans(3000)
    model = kind(20, random_state=0).fit(x, target_for(kind, score))
    assert model.directions_.tolist() == [1, -1, 1]
    assert model.category_orders_["region"][:2] == ["east", "north"]


def test_a_preset_is_obeyed_against_the_data():
    x, y = loans()
    model = DirectionalBoostingRegressor(20, directions={"income": -1, 1: "free"}).fit(x, y)
    assert model.directions_.tolist() == [-1, 0, 1]
    assert model.explain().loc["debt", "direction"] == "free"
    assert (model.predict(x.assign(income=70)) <= model.predict(x.assign(income=30))).all()


def test_a_category_is_held_to_the_order_of_its_first_use_unless_free():
    x, y = four_nodes([(40, +4), (40, +4), (40, -2), (40, -2)])
    x["x"] = x["x"].map({0: "q", 1: "p"})
    held = grow(x, y)
    assert held.category_orders_ == {"x": ["q", "p"]}
    assert held.predict(x[-2:]) == pytest.approx([1100, 1100])
    free = grow(x, y, free_categories=True)
    assert free.category_orders_ == {}
    assert free.predict(x) == pytest.approx(y, abs=1e-4)


def test_a_category_may_bring_its_own_order():
    x, y = loans()
    order = ["south", "west", "north", "east"]
    preset = DirectionalBoostingRegressor(10, directions={"region": order[::-1]}).fit(x, y)
    assert preset.category_orders_ == {"region": order[::-1]}
    x["region"] = pd.Categorical(x["region"], order, ordered=True)
    discovered = DirectionalBoostingRegressor(10).fit(x, y)
    assert (discovered.category_orders_, discovered.directions_[2]) == ({"region": order}, -1)


@pytest.mark.parametrize("value", [0.0, 10.0])
def test_missing_values_go_to_the_side_that_they_resemble(value):
    x = np.array([1, 2, 3, 4, np.nan, np.nan])[:, None]
    model = one_tree(max_depth=1).fit(x, [0, 0, 10, 10, value, value])
    assert model.predict(x) == pytest.approx([0, 0, 10, 10, value, value], abs=1e-6)


def test_being_missing_can_be_split_on_and_fixes_no_direction():
    x = np.array([1, 2, 3, np.nan])[:, None]
    model = one_tree().fit(x, [0, 0, 0, 8])
    assert model.predict(x) == pytest.approx([0, 0, 0, 8])
    assert model.directions_.tolist() == [0]
