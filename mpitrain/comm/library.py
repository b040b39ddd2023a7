"""Loads the MPI library without starting it."""

import re
from pathlib import Path

import mpi4py

from mpitrain.errors import InputError

# A process that only launches the ranks, or runs alone, must not join a world on import.
mpi4py.rc.initialize = False
mpi4py.rc.finalize = True

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise InputError(
        "no MPI library could be loaded: load your cluster's (`module load openmpi`, say), "
        "or on a single machine run `pip install mpich`"
    ) from error

__all__ = ["MPI", "allows_threads", "description", "path"]


def description() -> str:
    """The library's name and version."""
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def path() -> str | None:
    """The file that the library was loaded from, where the system says so."""
    maps = Path("/proc/self/maps")
    found = maps.exists() and re.search(r"(?m)/.*/libmpi(ch|_\w+)?\.so.*$", maps.read_text())
    return found[0] if found else None


def allows_threads() -> bool:
    """Whether several threads may call it at once. Ask only once it has started."""
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE
