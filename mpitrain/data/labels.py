"""Turns labels as people store them into class numbers."""

from collections.abc import Mapping, Sequence

import numpy as np

from mpitrain.data.array_files import Stored
from mpitrain.errors import InputError

MOST_CLASSES = 100_000


def read_labels(stored: Stored) -> np.ndarray:
    """A whole number or a name for each example, from those, a column of them, or one-hot rows."""
    labels, place = stored.read(), stored.place
    if labels.dtype.kind not in "biufSU":
        raise InputError(f"{place} should hold whole numbers or names, not {labels.dtype.name}")
    is_text = labels.dtype.kind in "SU"
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if labels.ndim == 2 and labels.size and not is_text:
        _require((np.count_nonzero(labels, axis=1) == 1) & (labels.max(axis=1) == 1),
                 labels, place, "a row of labels must be one-hot")  # fmt: skip
        return labels.argmax(axis=1)
    if labels.ndim != 1:
        raise InputError(f"{place} has shape {labels.shape}, and should have a label an example")
    if is_text:
        if labels.dtype.kind == "S":
            labels = np.strings.decode(labels, errors="backslashreplace")
        labels = np.strings.strip(labels)
        _require(labels != "", labels, place, "every example needs a label")
        return labels
    if labels.dtype.kind == "f":
        _require(labels == np.round(labels), labels, place, "a label is a whole number or a name")
    small = abs(labels.astype(np.float64)) < MOST_CLASSES
    _require(small, labels, place, f"class numbers must be below {MOST_CLASSES:,}")
    labels = labels.astype(np.int32)
    if (labels == 0).any() or (labels > 1).any():
        # Beside other classes, a negative label usually means "unknown". Only ±1 is plain.
        _require(labels >= 0, labels, place, "classes count from 0, or are just -1 and +1")
    return labels


def number_classes(splits: Mapping[str, np.ndarray]) -> tuple[list[str], list[np.ndarray]]:
    """The classes' names, and each split's labels as int32. Names are numbered in sorted order."""
    first, training = next(iter(splits.items()))
    known = np.unique(training)
    if len(known) < 2:
        raise InputError(f"{first} has fewer than two classes")
    if len(known) > MOST_CLASSES:
        raise InputError(f"{first} has {len(known):,} classes, and the most is {MOST_CLASSES:,}")
    if all(each.dtype.kind == "i" and each.min(initial=0) >= 0 for each in splits.values()):
        known = np.arange(max(each.max(initial=0) for each in splits.values()) + 1)
    names = [str(name) for name in known]
    return names, [number_as(names, labels, place) for place, labels in splits.items()]


def number_as(names: Sequence[str], labels: np.ndarray, place: str) -> np.ndarray:
    """Each label's place among `names`, as int32."""
    numbers = {name: number for number, name in enumerate(names)}
    distinct, which = np.unique(labels, return_inverse=True)
    numbered = np.array([numbers.get(str(each), -1) for each in distinct], np.int32)[which]
    _require(numbered >= 0, labels, place, "the training data has no such class")
    return numbered


def _require(fine: np.ndarray, labels: np.ndarray, place: str, rule: str) -> None:
    if not fine.all():
        row = int(fine.argmin())
        shown = np.array2string(np.asarray(labels[row]), threshold=12)
        raise InputError(f"{place} has {shown} at [{row}]: {rule}")
