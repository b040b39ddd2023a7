"""The default rule's fragments and rate, and that what was stored keeps the ones it had."""

from types import SimpleNamespace

import numpy as np
import pytest

from mpitrain.job import job_file
from mpitrain.outer import OuterConfig
from mpitrain.outer.config import RULES
from mpitrain.runs.same_job import resumed
from mpitrain.sweeps.format_1 import with_first_defaults


@pytest.mark.parametrize(
    ("keys", "fragments", "delay"),
    [
        ({}, 4, 3),
        ({"period": 1}, 1, 1),
        ({"period": 4}, 2, 2),
        ({"period": 120}, 12, 10),
        ({"delay": 12}, 1, 12),
        ({"delay": 5}, 2, 5),
        ({"delay": 1}, 12, 1),
        ({"fragments": 1}, 1, 12),
    ],
)
def test_fragments_take_the_link_in_turns(keys, fragments, delay):
    outer = OuterConfig.parse(keys, "outer")
    assert (outer.fragments, outer.delay) == (fragments, delay)


@pytest.mark.parametrize(
    ("keys", "islands", "rate"),
    [
        ([], 2, 0.5),
        ([], 4, 0.5),
        ([], 16, 0.5 * 4**0.33),
        ([], 1000, 0.5 * 4**0.33),
        (["outer.period=auto"], 16, 0.5 * 4**0.33),
        (["inner.kind=adamw"], 16, 0.5),
        (["outer.lr=0.3"], 16, 0.3),
        (["inner.kind=sgd", "outer.lr=0.3", "outer.lr_growth=0.5"], 9, 0.45),
    ],
)
def test_the_rate_grows_with_the_islands_under_muon_unless_it_is_given(keys, islands, rate):
    x, moved = np.zeros(64), np.full(64, 0.1)
    job = job_file.load("quickstart", [*keys, "outer.penalty=none", "outer.pull=0"])
    assert job_file.parse(job.tables()).outer.lr_growth == job.outer.lr_growth
    rule = job.outer.with_period().build_rule(x, islands)
    rule.reducer = SimpleNamespace(residual=None)
    rule.land(moved)
    assert x == pytest.approx(rate * moved)


def test_a_run_and_a_sweep_from_before_keep_one_fragment_and_a_steady_rate(tmp_path):
    job = job_file.load("quickstart", [])
    stored = job.tables()
    stored["outer"] |= {"fragments": 1, "delay": 12, "pull": 0.5}
    del stored["outer"]["lr_growth"]
    for kept in (resumed(job.given(), stored, tmp_path), with_first_defaults(job)):
        outer = kept.outer
        assert (outer.fragments, outer.delay, outer.pull, outer.lr_growth) == (1, 12, 0.5, 0)


def test_a_loop_with_an_unknown_optimizer_keeps_a_steady_rate():
    assert OuterConfig.parse({}, "outer").lr_growth == 0


def test_the_default_rule_can_be_made_to_block():
    class Blocking(RULES["co2-carry"]):
        blocks = True

    outer = OuterConfig.parse({"kind": Blocking}, "outer")
    assert (outer.lands_after, outer.pull) == (0, 1)
