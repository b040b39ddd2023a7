"""Loads the MPI library without starting it."""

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

__all__ = ["MPI", "description"]


def description() -> str:
    """The library's name and version."""
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"
