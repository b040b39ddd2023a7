"""Copies between images and patches: a row for each pixel, of everything its kernel covers.

The runs copied are a few cache lines long. A loop that the compiler vectorises spends longer
setting itself up than that, so these move whole vectors by hand.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mpitrain.ops.cpu.compile import inlined

LINE = 16  # values


def _line_at(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    start = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(start, ir.VectorType(ir.FloatType(), LINE).as_pointer())


def _line_mover(add: bool) -> Any:
    @intrinsic
    def move(_: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            written = _line_at(context, builder, target, *values[:2])
            line = builder.load(_line_at(context, builder, source, *values[2:]), align=4)
            if add:
                line = builder.fadd(line, builder.load(written, align=4))
            builder.store(line, written, align=4)

        return types.void(target, types.intp, source, types.intp), generate

    return move


_copy_line, _add_line = _line_mover(add=False), _line_mover(add=True)


@inlined
def pad(image: np.ndarray, framed: np.ndarray, margin: int) -> None:
    """Copy [height, width × channels] inside a frame that is `margin` rows deep."""
    rows, length = image.shape
    left = (framed.shape[1] - length) // 2
    for row in range(rows):
        source, target = image[row], framed[row + margin, left:]
        for i in range(length):
            target[i] = source[i]


@inlined
def unpad(framed: np.ndarray, image: np.ndarray, margin: int, accumulate: bool) -> None:
    rows, length = image.shape
    left = (framed.shape[1] - length) // 2
    for row in range(rows):
        source, target = framed[row + margin, left:], image[row]
        for i in range(length):
            target[i] = target[i] + source[i] if accumulate else source[i]


@inlined
def gather(
    framed: np.ndarray, corners: np.ndarray, side: int, pitch: int, patches: np.ndarray
) -> None:
    """Fill a patch for each top left corner in a flat framed image, whose rows are `pitch` apart.

    Runs are copied in order and in whole lines, so both arrays need a line to spare at the end.
    """
    run = patches.shape[1] // side
    for pixel in range(len(corners)):
        for row in range(side):
            to, start, done = (pixel * side + row) * run, corners[pixel] + row * pitch, 0
            while done < run:
                _copy_line(patches, to + done, framed, start + done)
                done += LINE


@inlined
def scatter(
    patches: np.ndarray, corners: np.ndarray, side: int, pitch: int, framed: np.ndarray
) -> None:
    """Add each patch to where `gather` takes it from."""
    run = patches.shape[1] // side
    lines = run - run % LINE
    for pixel in range(len(corners)):
        for row in range(side):
            to = corners[pixel] + row * pitch
            for done in range(0, lines, LINE):
                _add_line(framed, to + done, patches, (pixel * side + row) * run + done)
            for done in range(lines, run):
                framed[to + done] += patches[pixel, row * run + done]
