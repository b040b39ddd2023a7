"""The search core, against a plain loop."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpitrain.tune.search import Outcome, StageFailed, StepwiseSearch, count_folds


def run(candidates, start, loss, repeat=False, higher_is_better=False):
    """The stages, and every setting that was trained."""
    trained = []

    def evaluate(settings):
        trained.extend(settings)
        return [Outcome.scored(loss(setting)) for setting in settings]

    search = StepwiseSearch(evaluate, lambda s: frozenset(s.items()), higher_is_better)
    return list(search.stages(candidates, start, repeat)), trained


@st.composite
def problems(draw):
    """Few distinct losses, so that ties are common."""
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    candidates = {f"key{n}": list(range(size)) for n, size in enumerate(sizes)}
    start = {key: draw(st.sampled_from(values)) for key, values in candidates.items()}
    dice = random.Random(draw(st.integers(0, 10**6)))
    losses = {point: dice.randrange(5) for point in itertools.product(*candidates.values())}
    return candidates, start, lambda setting: losses[tuple(setting[key] for key in candidates)]


@given(problems())
def test_one_pass_is_the_plain_loop_at_the_sum_of_the_candidates(problem):
    candidates, start, loss = problem
    expected = dict(start)
    for key, values in candidates.items():
        losses = [loss(expected | {key: value}) for value in values]
        expected[key] = values[losses.index(min(losses))]
    stages, trained = run(candidates, start, loss)
    assert stages[-1].best.setting == expected
    assert len(trained) == 1 + sum(len(values) - 1 for values in candidates.values())
    mirrored, _ = run(candidates, start, lambda setting: -loss(setting), higher_is_better=True)
    assert mirrored[-1].best.setting == expected


@given(problems())
def test_repeating_ends_where_no_single_change_helps_and_trains_nothing_twice(problem):
    candidates, start, loss = problem
    stages, trained = run(candidates, start, loss, repeat=True)
    best = stages[-1].best.setting
    for key, values in candidates.items():
        assert all(loss(best | {key: value}) >= loss(best) for value in values)
    assert len({frozenset(setting.items()) for setting in trained}) == len(trained)


def test_a_second_pass_follows_a_valley():
    def loss(setting):
        return (setting["a"] - setting["b"]) ** 2 + 3 * (setting["b"] - 4) ** 2

    candidates, start = {"a": range(5), "b": range(5)}, {"a": 0, "b": 0}
    assert run(candidates, start, loss)[0][-1].best.setting == {"a": 0, "b": 3}
    stages, _ = run(candidates, start, loss, repeat=True)
    assert stages[-1].best.setting == {"a": 4, "b": 4}
    assert [stage.pass_number for stage in stages] == [1, 1, 2, 2, 3, 3, 4, 4]


def test_a_score_that_is_not_finite_never_wins():
    losses = {1: float("nan"), 2: float("-inf"), 3: 7.0}
    (stage,), _ = run({"a": [1, 2, 3]}, {}, lambda setting: losses[setting["a"]])
    assert stage.best.setting == {"a": 3}
    assert stage.trials[0].outcome == Outcome(None, "its score is nan")


def test_a_stage_that_fails_whole_gives_the_cause():
    with pytest.raises(StageFailed, match="candidate for a failed; with 1, 2: its score is nan"):
        run({"a": [1, 2]}, {}, lambda setting: float("nan"))


def test_as_many_folds_as_hyperparameters_but_at_least_two():
    assert [count_folds("parameters", n) for n in (1, 2, 6)] == [2, 2, 6]
    assert count_folds(3, 6) == 3
