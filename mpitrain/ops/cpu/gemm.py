"""Our own matrix product, for processors with AVX2 but no AVX-512.

There OpenBLAS clears the result and copies both operands before it multiplies. This copies `b`,
into panels one vector wide, but `a` only if it lies badly for the cache, and fetches the next rows
of `a` while it multiplies. Each sum has one fixed order.
"""

from typing import Any, NamedTuple

import llvmlite.binding

from mpitrain.ops.cpu import vectors
from mpitrain.ops.cpu.compile import inlined, serial, share
from mpitrain.ops.cpu.scalar import ZERO
from mpitrain.ops.cpu.vectors import LANES, SQUARE, load, multiply_add, read, spread, store

_FEATURES = llvmlite.binding.get_host_cpu_features()
SUITS_PROCESSOR = bool(_FEATURES.get("avx2") and not _FEATURES.get("avx512f"))

# The sums of a tile, ROWS × LANES, take 12 of the 16 registers.
ROWS = 6
# Its rows of `a` stay in the first cache, and a block of `b` in the second.
MOST_DEPTH, _BLOCK_BYTES = 384, 192 << 10
_LINE = 4 * LANES
# The most rows of `a` that are copied at a time.
_BAND = 1024


class Matrix(NamedTuple):
    """An address, and the bytes to the next row and the next column. One of those two is 4."""

    start: int
    down: int
    along: int


@inlined
def takes(rows: int, columns: int, depth: int, a: Matrix, beta: float) -> bool:
    """Whether `multiply` can do a product, and faster than BLAS, as measured on Zen 3."""
    if not (SUITS_PROCESSOR and columns >= LANES and depth > 0 and beta in (0, 1)):
        return False
    if -columns % LANES > columns / 12:  # the last panel would repeat too much
        return False
    return _is_read_in_place(rows, columns, a) or _repays_a_copy(rows, columns, depth)


@inlined
def _is_read_in_place(rows: int, columns: int, a: Matrix) -> bool:
    if a.along != 4:  # a transposed `a` gives each tile only part of a cache line
        return a.along <= 2048 and columns <= 192 and rows * columns <= 2**15
    return a.down % 4096 != 0  # rows that lie whole pages apart compete for the cache


@inlined
def _repays_a_copy(rows: int, columns: int, depth: int) -> bool:
    return min(rows, depth) >= LANES and columns >= 4 * LANES


@serial
def multiply(
    rows: int, columns: int, depth: int, alpha: Any, a: Matrix, b: Matrix, add: bool, out: Matrix
) -> None:
    """out = alpha a b, or with `add` that plus out, which is row-major."""
    layers, deep = -(-depth // MOST_DEPTH), _even(depth, MOST_DEPTH)
    wide = LANES * _even(-(-columns // LANES), _BLOCK_BYTES // (deep * _LINE))
    panels = vectors.on_stack(_BLOCK_BYTES)
    # An odd count of cache lines spreads a copy's rows over all the cache's sets.
    down = _LINE * (-(-deep // LANES) | 1)
    copies = _repays_a_copy(rows, columns, depth) and not _is_read_in_place(rows, columns, a)
    # It is too large for a thread's stack. With no memory for it, `a` is read in place after all.
    copy = Matrix(vectors.allocate(_LINE, min(rows, _BAND) * down) if copies else 0, down, 4)
    bands = -(-rows // _BAND) if copy.start else 1
    for band in range(bands):
        top, bottom = share(rows, band, bands)
        for layer in range(layers):
            first, last = share(depth, layer, layers)
            part = _from(a, top, first)
            if copy.start:
                _copy(bottom - top, last - first, part, copy, False)
                part = copy
            for left in range(0, columns, wide):
                _block(
                    bottom - top, min(wide, columns - left), last - first,
                    alpha, part, _from(b, first, left),
                    add or first > 0, _from(out, top, left), panels,
                )  # fmt: skip
    vectors.free(copy.start)


@inlined
def _even(count: int, most: int) -> int:
    """The size of the fewest equal pieces that are no larger than `most`."""
    return -(-count // -(-count // most))


@inlined
def _from(matrix: Matrix, row: int, column: int) -> Matrix:
    start, down, along = matrix
    return Matrix(start + row * down + column * along, down, along)


@inlined
def _block(
    rows: int, columns: int, depth: int,
    alpha: Any, a: Matrix, b: Matrix, add: bool, out: Matrix, panels: int,
) -> None:  # fmt: skip
    _copy(depth, columns, b, Matrix(panels, _LINE, 4), True)
    last, repeated = columns - LANES, -columns % LANES
    last_panel = Matrix(panels + 4 * (last + repeated) * depth, _LINE, 4)
    for column in range(repeated if add else 0):  # which must not be added twice
        for row in range(depth):
            store(_from(last_panel, row, column).start, ZERO)
    for top in range(0, rows, ROWS):
        for left in range(0, columns, LANES):
            _tile(
                min(ROWS, rows - top), depth, alpha, _from(a, top, 0), panels + 4 * left * depth,
                add, _from(out, top, min(left, last)), ROWS + min(left // LANES, ROWS - 1),
            )  # fmt: skip


@serial
def _copy(rows: int, columns: int, source: Matrix, target: Matrix, in_panels: bool) -> None:
    """LANES columns at a time: to the same columns of `target`, or each lot below the last.

    A last lot that would overhang moves left, and repeats some columns.
    """
    # Either way, in the order that `source` lies in.
    if source.along == 4:
        for row in range(rows):
            for left in range(0, columns, LANES):
                column = min(left, columns - LANES)
                to = _from(target, row, left * rows if in_panels else column)
                store(to.start, load(_from(source, row, column).start))
        return
    whole = rows - rows % SQUARE
    for left in range(0, columns, LANES):
        column = min(left, columns - LANES)
        lot, to = _from(source, 0, column), _from(target, 0, left * rows if in_panels else column)
        for row in range(0, whole, SQUARE):
            for half in range(0, LANES, SQUARE):
                square, turned = _from(lot, row, half), _from(to, row, half)
                vectors.transpose(square.start, lot.along, turned.start, to.down)
        for row in range(whole, rows):
            for lane in range(LANES):
                store(_from(to, row, lane).start, read(_from(lot, row, lane).start))


@inlined
def _tile(
    rows: int, depth: int, alpha: Any, a: Matrix, panel: int, add: bool, out: Matrix, ahead: int
) -> None:
    """A short tile repeats its last row. Row `ahead` of `a` is fetched for later tiles."""
    at, down, along = a
    last = (rows - 1) * down
    to_1, to_2, to_3 = min(down, last), min(2 * down, last), min(3 * down, last)
    to_4 = min(4 * down, last)
    for row in range(ROWS):
        vectors.prefetch(_from(out, row, LANES - 1).start)
    sum_0 = sum_1 = sum_2 = sum_3 = sum_4 = sum_5 = spread(ZERO)
    for step in range(depth):
        vectors.prefetch(at + ahead * down)
        line = load(panel + step * _LINE)
        sum_0 = multiply_add(spread(read(at)), line, sum_0)
        sum_1 = multiply_add(spread(read(at + to_1)), line, sum_1)
        sum_2 = multiply_add(spread(read(at + to_2)), line, sum_2)
        sum_3 = multiply_add(spread(read(at + to_3)), line, sum_3)
        sum_4 = multiply_add(spread(read(at + to_4)), line, sum_4)
        sum_5 = multiply_add(spread(read(at + last)), line, sum_5)
        at += along
    sums = (sum_0, sum_1, sum_2, sum_3, sum_4, sum_5)
    for row in range(ROWS):
        if row < rows:
            target = out.start + row * out.down
            kept = load(target) if add else spread(ZERO)
            store(target, multiply_add(spread(alpha), sums[row], kept))
