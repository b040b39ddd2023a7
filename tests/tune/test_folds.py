"""What each fold trains on and is scored on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpitrain.data import DataConfig
from mpitrain.data.folds import stratified
from mpitrain.errors import InputError
from mpitrain.ops.base import IGNORED


def seen(data, part):
    """What training and validation meet of the batches' inputs or targets."""
    trained = np.concatenate([getattr(data.batch(0, n, 0, 1, 64), part) for n in range(40)])
    scored = [getattr(b, part)[b.targets != IGNORED] for b in data.validation(0, 1, 4)]
    return set(trained.ravel().tolist()), np.concatenate(scored).ravel().tolist()


def test_folds_of_text_are_contiguous_blocks_that_training_never_sees(tmp_path):
    (tmp_path / "counting.txt").write_bytes(bytes(range(33, 123)))
    for fold in (1, 2, 3):
        keys = {"path": str(tmp_path / "counting.txt"), "fold": fold, "folds": 3}
        data, block = DataConfig.parse(keys).load(3), range(30 * fold + 3, 30 * fold + 33)
        assert seen(data, "targets")[1] == list(block[1:])
        assert seen(data, "inputs")[0] | seen(data, "targets")[0] == set(range(33, 123)) - set(
            block
        )


def test_folds_of_classes_cover_the_training_examples_and_none_that_chose_the_winner(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.arange(200.0)[:, None], y=np.arange(200) % 2)
    keys = {"path": str(tmp_path / "rows.npz")}
    usual, scored = seen(DataConfig.parse(keys).load(None), "inputs")[0], []
    for fold in (1, 2, 3):
        data = DataConfig.parse(keys | {"fold": fold, "folds": 3}).load(None)
        trained, held_out = seen(data, "inputs")
        assert trained == usual - set(held_out)
        scored += held_out
    assert sorted(scored) == sorted(usual)


@given(st.lists(st.integers(0, 3), min_size=7), st.integers(2, 7))
def test_folds_are_even_in_all_and_in_each_class(labels, folds):
    labels = np.array(labels)
    assigned = stratified(labels, folds)
    for members in (labels >= 0, *(labels == label for label in range(4))):
        assert np.ptp(np.bincount(assigned[members], minlength=folds)) <= 1


@pytest.mark.parametrize("keys", [{"fold": 1}, {"folds": 3}, {"fold": 4, "folds": 3}])
def test_a_fold_must_be_one_of_the_folds(keys):
    with pytest.raises(InputError, match=r"data\.fold .*data\.folds"):
        DataConfig.parse({"path": "corpus.txt"} | keys, "data")
