"""Run on three ranks: fits uneven shares together, and compares with a fit of the whole."""

import numpy as np
import pytest
from sklearn.base import clone

from mpitrain import trees
from mpitrain.comm.world import everyone
from mpitrain.errors import InputError
from mpitrain.trees import levels, schema
from tests.trees.tables import fingerprint, loans

world = everyone()
schema.SAMPLE_ROWS, levels.HISTOGRAM_BYTES = 700, 100_000  # as if the table were large
x, score = loans(2000)
x["income"] = x["income"].where(x.index % 3 == 0, 50.0)  # so that some rows are the same
order = x.assign(score=score).sort_values(["region", "score"]).index  # and the shares differ
x, score = x.loc[order], score[order]
weights = np.random.default_rng(0).exponential(0.5, len(x)) * (x.index % 9 > 0)
ends = [0, 90, 90, len(x)]  # the second rank has no rows
mine = slice(*ends[world.rank : world.rank + 2])

for model, y in [
    (trees.DirectionalBoostingRegressor(30, subsample=0.7, early_stopping=True), score),
    (trees.DirectionalBoostingClassifier(5), np.array(list("abc"))[np.digitize(score, [-2, 2])]),
    (trees.DirectionalForestClassifier(5, criterion="entropy"), score > 0),
    (trees.DirectionalForestRegressor(3, max_depth=None, max_features=2), score),
]:
    model.set_params(random_state=1)
    together = clone(model).fit(x[mine], y[mine], weights[mine], world=world)
    if world.rank == world.size - 1:  # and a fit without `world` involves no other rank
        assert fingerprint(together) == fingerprint(model.fit(x, y, weights)), model
    assert len(set(world.gather(fingerprint(together)))) == 1

unseeded = trees.DirectionalForestRegressor(2).fit(x[mine], score[mine], world=world)
assert len(set(world.gather(fingerprint(unseeded)))) == 1

spoilt = x.astype({"debt": object})
spoilt.iloc[-1, 1] = "lots"
with pytest.raises(InputError, match="column 'debt'"):
    unseeded.fit(spoilt[mine], score[mine], world=world)
with pytest.raises(InputError, match="different columns"):
    unseeded.fit(x[mine].iloc[:, world.rank :], score[mine], world=world)
print("same")
