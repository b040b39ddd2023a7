import h5py
import numpy as np
import pytest

from mpitrain.errors import InputError
from mpitrain.trees import DirectionalBoostingRegressor, load
from tests.trees.tables import CLASSIFIERS, ESTIMATORS, loans, output


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_loaded_model_is_the_one_that_was_saved(kind, tmp_path):
    x, y = loans()
    x.loc[0, "income"] = -np.inf
    if kind in CLASSIFIERS:
        y = np.array(["née", "b", "c"])[np.digitize(y, [-2, 2])]
    model = kind(np.int64(4), directions={"debt": -1}, early_stopping=True).fit(x, y)
    model.save(tmp_path / "model.h5")
    loaded = load(tmp_path / "model.h5")
    assert (type(loaded), loaded.get_params()) == (kind, model.get_params())
    assert np.array_equal(output(loaded, x), output(model, x))
    assert np.array_equal(loaded.predict(x), model.predict(x))
    assert loaded.explain().equals(model.explain())
    assert loaded.category_orders_ == model.category_orders_


@pytest.fixture
def saved(tmp_path):
    DirectionalBoostingRegressor(2).fit(*loans()).save(tmp_path / "model.h5")
    return tmp_path / "model.h5"


def test_a_newer_format_is_refused_by_name(saved):
    with h5py.File(saved, "r+") as file:
        file.attrs["version"] = 2
    with pytest.raises(InputError, match="tree model format 2"):
        load(saved)


@pytest.mark.parametrize("field", ["left", "column"])
def test_a_node_that_points_outside_the_model_is_refused(saved, field):
    with h5py.File(saved, "r+") as file:
        nodes = file["trees/0/nodes"][:]
        nodes[field][0] = 10**6
        file["trees/0/nodes"][:] = nodes
    with pytest.raises(InputError, match="damaged"):
        load(saved)


def test_a_file_cut_short_is_refused(saved):
    saved.write_bytes(saved.read_bytes()[:-200])
    with pytest.raises(InputError, match="damaged"):
        load(saved)
