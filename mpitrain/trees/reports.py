"""Which variables a model, a leaf or a prediction rests on."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mpitrain.errors import InputError
from mpitrain.trees.columns import Categories
from mpitrain.trees.ensemble import Ensemble
from mpitrain.trees.splits import FREE, UNDECIDED

DIRECTION_NAMES = {1: "+1", -1: "-1", FREE: "free", UNDECIDED: "none"}


def category_orders(ensemble: Ensemble) -> dict[str, list[str]]:
    """For each directed category, its labels in the order that its direction refers to."""
    return {
        column.name: [column.labels[bin_ - 1] for bin_ in entry["order"][: len(column.labels)]]
        for column, entry in zip(ensemble.columns, ensemble.table.entries, strict=True)
        if isinstance(column, Categories) and entry["state"] in (1, -1)
    }


def total_gains(ensemble: Ensemble) -> np.ndarray:
    nodes = ensemble.directed_trees().nodes
    return np.bincount(nodes["column"], nodes["gain"], len(ensemble.columns))


def of_model(ensemble: Ensemble) -> pd.DataFrame:
    trees = ensemble.directed_trees()
    return _ranked(_report(ensemble, trees.nodes[trees.splits()]))


def of_leaves(ensemble: Ensemble, leaf_by_tree: Mapping[int, int]) -> pd.DataFrame:
    """The report on the paths to these leaves, with how far each variable moved the score."""
    trees = ensemble.directed_trees()
    splits, lefts = trees.splits(), trees.left_children()
    parents = np.full(len(trees.nodes), -1)
    parents[lefts[splits]] = parents[lefts[splits] + 1] = splits
    sizes = np.diff(trees.roots, append=len(trees.nodes))
    on_paths = []
    for tree, leaf in leaf_by_tree.items():
        exists = 0 <= tree < len(sizes) and 0 <= leaf < sizes[tree]
        if not exists or trees.nodes["left"][trees.roots[tree] + leaf] != leaf:
            raise InputError(f"the model has no leaf {leaf} in tree {tree}")
        node = trees.roots[tree] + leaf
        while parents[node] >= 0:
            on_paths.append(node)
            node = parents[node]

    below, above = trees.nodes[on_paths], trees.nodes[parents[on_paths]]
    moves = ensemble.rate * (below["value"] - above["value"])
    report = _report(ensemble, above)
    report["contribution"] = np.bincount(above["column"], moves, len(report)).astype(float)
    return _ranked(report[report["splits"] > 0])


def as_text(ensemble: Ensemble, report: pd.DataFrame) -> str:
    """A report as a table for the terminal, with what its directions mean."""
    subject = ensemble.target.meaning()
    lines = [f"More of a +1 variable never lowers {subject}; more of a -1 never raises it.", ""]
    if report.empty:
        return "No split was made, so no variable has a part in it."
    lines.append(report.reset_index().to_string(index=False, float_format="{:.4g}".format))
    orders = {n: order for n, order in category_orders(ensemble).items() if n in report.index}
    if orders:
        lines += ["", "Categories, from less to more:"]
        lines += [f"  {name}: {', '.join(order)}" for name, order in orders.items()]
    return "\n".join(lines)


def cell_as_text(cell: object) -> str:
    if pd.isna(cell):
        return "(missing)"
    return f"{cell:.7g}" if isinstance(cell, float) else str(cell)


def _report(ensemble: Ensemble, splits: np.ndarray) -> pd.DataFrame:
    count = len(ensemble.columns)
    return pd.DataFrame(
        {
            "direction": [DIRECTION_NAMES[state] for state in ensemble.table.states],
            "gain": np.bincount(splits["column"], splits["gain"], count).astype(float),
            "splits": np.bincount(splits["column"], minlength=count),
            "decided_on_rows": ensemble.table.support,
        },
        index=pd.Index([column.name for column in ensemble.columns], name="variable"),
    )


def _ranked(report: pd.DataFrame) -> pd.DataFrame:
    return report.sort_values("gain", ascending=False, kind="stable")
