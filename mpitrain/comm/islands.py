"""Groups of ranks that average their gradients every step, and act as one in a round."""

from mpitrain.comm.world import World
from mpitrain.errors import InputError


def island_of(world: World, island: int | str) -> World:
    """This rank's island: its node, or its run of `island` consecutive ranks. Collective."""
    with world.together():
        if isinstance(island, int) and world.size % island:
            raise InputError(f"outer.island ({island}) must divide the {world.size} ranks")
    if isinstance(island, int):
        return world.split(world.rank // island)
    sizes = set(world.gather(world.node.size))
    with world.together():
        if len(sizes) > 1:
            raise InputError(
                f'outer.island = "node" needs equally many ranks on each node, not {sorted(sizes)}'
            )
    return world.node.split(0)
