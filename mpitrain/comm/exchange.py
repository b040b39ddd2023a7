"""Each rank hands every other rank something of its own."""

from typing import TypeVar

from mpitrain.comm.world import World

T = TypeVar("T")


def exchange(world: World, parcels: list[T]) -> list[T]:
    """Send `parcels[r]` to rank r, and return what each rank sent here, in rank order."""
    world.barrier()  # it sleeps while a slow rank catches up; alltoall spins
    return world.comm.alltoall(parcels)
