"""Sums down columns, in two stages: each block of a kernel leaves a row, and those are joined."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mpitrain.ops.base import Array
from mpitrain.ops.cuda.device import Device
from mpitrain.ops.cuda.reductions import MOST_BLOCKS
from mpitrain.ops.cuda.source import pack, runs

# A block that sums columns: packs across, and rows at a time.
COLUMN_BLOCK = (32, 16)
# One stage is the quicker up to this many rows.
_FEW_ROWS = 512
# A launch's joins are its argument, which may have 4 KB. It is compiled for few and for many.
FEW_JOINS, MOST_JOINS = 3, 100


def column_grid(rows: int, packs: int) -> tuple[int, int]:
    """Blocks across a matrix whose rows have `packs`, and blocks down it."""
    across = runs(packs, COLUMN_BLOCK[0])
    return across, max(1, min(MOST_BLOCKS // across, runs(rows, 8 * COLUMN_BLOCK[1])))


class ColumnSums:
    def __init__(self, device: Device) -> None:
        self._device, self._may_wait = device, False
        # As `Join` in columns.cu has them.
        self._waiting: list[tuple[int, int, int, int, int]] = []

    def sum_rows(self, x: Array, out: Array) -> None:
        rows, columns = x.shape
        count = pack(columns, x, out)
        kernel = self._device.kernel("columns.sum_rows", T=x.dtype, PACK=count, JOINS=FEW_JOINS)
        across, parts = column_grid(rows, columns // count)
        if rows <= _FEW_ROWS or parts == 1:
            kernel(across, COLUMN_BLOCK, x, out, rows, columns)
        else:
            with self.joined(parts, out) as partials:
                kernel((across, parts), COLUMN_BLOCK, x, partials, rows, columns)

    @contextmanager
    def joined(self, rows: int, *results: Array | None) -> Iterator[Array]:
        """Rows for a kernel to fill, whose columns are those of each result in turn.

        The results are equally long. Any but the first may be None, if it is not wanted.
        """
        assert results[0] is not None
        if len(self._waiting) + len(results) > MOST_JOINS:
            self._join()
        each = results[0].size
        row = each * len(results)
        place = len(self._waiting) if self._may_wait else "now"
        yield (partials := self._device.scratch(f"column sums, {place}", rows, row))
        for n, out in enumerate(results):
            if out is not None:
                start = partials.data.ptr + n * each * partials.itemsize
                self._waiting.append((start, out.data.ptr, rows, row, each))
        if not self._may_wait:
            self._join()

    @contextmanager
    def joining(self, late: bool) -> Iterator[None]:
        """Inside, second stages follow their first at once, or if `late` share a launch."""
        outside, self._may_wait, self._waiting = (self._may_wait, self._waiting), late, []
        try:
            yield
            self._join()
        finally:
            self._may_wait, self._waiting = outside

    def _join(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            most = FEW_JOINS if len(waiting) <= FEW_JOINS else MOST_JOINS
            joins = np.zeros(1, [("each", np.int64, (most, 5))])
            joins["each"][0, : len(waiting)] = waiting
            across = runs(max(columns for *_, columns in waiting), COLUMN_BLOCK[0])
            kernel = self._device.kernel("columns.join_rows", T="float", PACK=1, JOINS=most)
            kernel((across, len(waiting)), COLUMN_BLOCK, joins)
