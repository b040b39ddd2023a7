"""Run on each rank: every rule and wire on a user's own CuPy array, against the serial loop."""

import sys

import cupy
import numpy as np

from mpitrain import Rounds
from mpitrain.comm.world import everyone
from mpitrain.outer import RULES
from tests.serial_rules import simulate

SIZE, STEPS, RATE = 203, 11, 0.2


def noise(rank, step):
    return np.random.default_rng((rank, step)).normal(size=SIZE)


def check(world, dtype, tolerance, **keys):
    keys |= {"period": 3, "lr": 0.6, "momentum": 0.4}
    if keys["kind"] == "co2-carry":
        keys |= {"delay": 2, "pull": 0.7}
    x = cupy.asarray(noise(world.rank, STEPS), dtype)
    rounds = Rounds(x, **keys)
    for step in range(STEPS):
        x -= RATE * (x - cupy.asarray(noise(world.rank, step), dtype))
        rounds.step(lr=RATE)
    rounds.finish()

    def inner_step(rows, step):
        return rows - RATE * (rows - [noise(rank, step) for rank in range(world.size)])

    start = np.tile(noise(0, STEPS), (world.size, 1))
    *_, expected = simulate(start, inner_step, STEPS, rates=[RATE] * STEPS, **keys)
    errors = abs(x.get() - expected[0])
    # On a narrow wire a last bit can tip a value to the next code.
    assert (np.median(errors) if "wire" in keys else errors.max()) < tolerance, (keys, errors)
    assert len(set(world.gather(x.get().tobytes()))) == 1


def main():
    world = everyone()
    with cupy.cuda.Stream(non_blocking=True):
        for kind in RULES:
            check(world, np.float32, 1e-5, kind=kind)
        check(world, np.float32, 1e-5, kind="co2", penalty="element")
        for wire in ("bfloat16", "int8", "int4", "int2"):
            check(world, np.float32, 1e-3, kind="co2-carry", wire=wire)
    check(world, np.float64, 1e-12, kind="co2-carry")
    assert not {"cudnn", "mpitrain.ops.cuda.blas"} & set(sys.modules)
    print("checked")


if __name__ == "__main__":
    main()
