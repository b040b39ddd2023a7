"""Cells as people type them: padded, marked as missing, with decimal commas, in another case."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from mpitrain.errors import InputError
from mpitrain.trees import cells
from mpitrain.trees.columns import Categories, Column

MISSING_MARKS = ("?", "na", "n/a", "#n/a", "nan", "null")


@dataclass(frozen=True)
class Spelling:
    missing: Sequence[str] = MISSING_MARKS
    decimal_comma: bool = False

    def tidy(self, column: pd.Series) -> pd.Series:
        if not isinstance(column.dtype, pd.StringDtype):
            codes = pd.to_numeric(pd.Series(self.missing), errors="coerce").dropna()  # such as -999
            marks = [*self.missing, *codes]
            return (
                column.mask(column.isin(marks))
                if len(codes) or column.dtype.kind == "O"
                else column
            )
        column = column.str.strip()
        marks = ["", *(mark.lower() for mark in self.missing)]
        if (missing := column.str.lower().isin(marks)).any():
            column = column.mask(missing)
        if self.decimal_comma:
            # A point is then a thousands mark, and must not be read as a decimal one.
            column = column.str.replace(r"^([-+]?\d+)\.(\d+)$", r"\1 \2", regex=True)
            column = column.str.replace(r"^([-+]?\d*),(\d+(?:[eE].*)?)$", r"\1.\2", regex=True)
        return column


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", cells.canonical(label)).strip().casefold()


def require_one_spelling(name: str, labels: Iterable[str], remedy: str) -> None:
    """Labels such as Yes and yes may be a slip, or may differ on purpose."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        if (first := seen.setdefault(_folded(label), label)) != label:
            raise InputError(
                f"column {name!r} holds both {first!r} and {label!r}: spell them alike, or if "
                f"they really differ give {remedy}"
            )


def as_trained(values: pd.Series, column: Column) -> pd.Series:
    """Respell cells as the model knows them, where that leaves no doubt."""
    if not isinstance(column, Categories):
        if not isinstance(values.dtype, pd.StringDtype):
            return values
        truth = values.str.lower()
        return values.mask(truth.isin(["true"]), "1").mask(truth.isin(["false"]), "0")
    counts, known = Counter(map(_folded, column.labels)), set(column.labels)
    by_fold = {_folded(label): label for label in column.labels if counts[_folded(label)] == 1}
    codes, labels = cells.labels(values)
    respelt = [label if label in known else by_fold.get(_folded(label)) for label in labels]
    new_codes = pd.Index(column.labels).get_indexer([*respelt, None])[codes]
    return pd.Series(pd.Categorical.from_codes(new_codes, column.labels), values.index)
