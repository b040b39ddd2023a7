"""Gives a PyTorch process its rank, its GPU, its share of the cores and its island."""

import atexit
import os
import socket
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import distributed

from mpitrain.comm.cores import share_of_cores
from mpitrain.comm.departures import watch_departures
from mpitrain.comm.islands import island_of
from mpitrain.comm.world import World, everyone
from mpitrain.errors import InputError
from mpitrain.outer import OuterConfig

IslandSize = int | Literal["node"]


class Place(NamedTuple):
    """This process's rank among all the ranks, their number, and its device."""

    rank: int
    size: int
    device: torch.device


class Island(NamedTuple):
    """The same ranks, in the same order, as MPI and as `torch.distributed` know them."""

    world: World
    group: "distributed.ProcessGroup"


@dataclass
class _Started:
    # The ranks of the default process group, if it was started here.
    group_of: World | None = None
    # What `init` was last given, and what came of it.
    island_size: IslandSize | None = None
    island: World | None = None
    on_loopback: bool = False


_started = _Started()


def init(island: IslandSize | None = None) -> Place:
    """Start MPI and make this rank's GPU current, if there is one. Collective.

    `island` is a number of consecutive ranks, or "node". The default group of `torch.distributed`
    is then this rank's island, for `DistributedDataParallel` or `fully_shard` to work in.
    """
    world, device = everyone(), torch.device("cpu")
    watch_departures(world)
    limit_threads(world)
    if torch.cuda.is_available():
        device = torch.device("cuda", world.node.rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if island is not None:
        _started.island, _started.island_size = ranks_of_island(island), island
        start_distributed(_started.island)
    return Place(world.rank, world.size, device)


def ranks_of_island(size: IslandSize) -> World:
    """Collective."""
    world = everyone()
    with world.together():
        size = OuterConfig.parse({"island": size}, "outer").island
    world.require_same("the size of their islands", size)
    return island_of(world, size)


def chosen_island_size() -> IslandSize:
    """What `init` was given."""
    return _started.island_size or 1


def current_island() -> Island | None:
    """The island that `init` started, if it is still the default process group."""
    if _started.island and _started.island is _started.group_of and distributed.is_initialized():
        return Island(_started.island, distributed.distributed_c10d._get_default_group())
    return None


def start_distributed(ranks: World) -> None:
    """Make `ranks` the default group of `torch.distributed`. Collective over all the ranks."""
    with everyone().together():
        if distributed.is_initialized() and not _started.group_of:
            raise InputError(
                "torch.distributed has been started already: leave init_process_group to mpitrain"
            )
    if ranks is _started.group_of and distributed.is_initialized():
        return
    _stop_distributed()
    one_node = ranks.node.size == ranks.size
    if _started.on_loopback:
        del os.environ["GLOO_SOCKET_IFNAME"]
    _started.on_loopback = one_node and "GLOO_SOCKET_IFNAME" not in os.environ
    if _started.on_loopback:  # gloo checks nobody's identity, so it should face no network
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    os.environ["LOCAL_RANK"] = str(everyone().node.rank)
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
        store=_meeting_point(ranks, one_node),
        rank=ranks.rank,
        world_size=ranks.size,
    )
    _started.group_of = ranks
    atexit.register(_stop_distributed)


def limit_threads(world: World) -> None:
    """Left alone, every rank starts a thread on every core of its node. Collective."""
    share = share_of_cores(world)
    if share < torch.get_num_threads():
        torch.set_num_threads(share)


def _meeting_point(ranks: World, one_node: bool) -> "distributed.Store":
    """The first rank listens on any free port, and MPI tells the others which."""
    host, port, listener = "127.0.0.1" if one_node else socket.gethostname(), 0, None
    if ranks.rank == 0:
        server = socket.create_server((host if one_node else "", 0))
        port, listener = server.getsockname()[1], server.detach()
    host, port = ranks.gather((host, port))[0]
    return distributed.TCPStore(host, port, ranks.size, ranks.rank == 0, master_listen_fd=listener)


def _stop_distributed() -> None:
    """At exit, this also ends the wait of an island's other ranks."""
    if _started.group_of and distributed.is_initialized():
        distributed.destroy_process_group()
    _started.group_of = None
