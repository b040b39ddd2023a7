"""Starts ranks with the launcher that belongs to the MPI library, and reads what launchers say."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from mpitrain.errors import InputError

# Launchers give their ranks pipes, so the terminal's width travels in this variable.
TERMINAL_WIDTH = "MPITRAIN_TERMINAL_WIDTH"

# Innermost launcher first: `mpirun` inside an allocation also inherits SLURM's variables.
_SIZE_AND_RANK = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}

# The first of each pair is Open MPI 4's spelling, the second Open MPI 5's.
_OPEN_MPI_DEFAULTS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_orte_execute_quiet": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


class Launch(NamedTuple):
    """What a launcher meant to start, and the variable in which it said so."""

    variable: str
    size: int
    rank: int


def intended() -> Launch | None:
    """The launch this process belongs to, if any."""
    for size, rank in _SIZE_AND_RANK.items():
        if size in os.environ:
            return Launch(size, int(os.environ[size]), int(os.environ.get(rank, 0)))
    return None


def launcher(ranks: int) -> tuple[list[str], dict[str, str]]:
    """The start of a command line that runs `ranks` ranks here, and its environment."""
    from mpitrain.comm.library import MPI

    open_mpi = MPI.get_vendor()[0] == "Open MPI"
    # mpi4py prefers a library in the virtual environment, unless it is told which to load.
    folders = os.get_exec_path()
    own = sysconfig.get_path("scripts")
    if "MPI4PY_LIBMPI" in os.environ:
        folders = [*(folder for folder in folders if folder != own), own]
    else:
        folders = [own, *folders]
    program = shutil.which("mpiexec", path=os.pathsep.join(folders))
    if program is None:
        raise InputError("-n needs `mpiexec`, which is not on PATH: load your MPI module first")
    environment = (_OPEN_MPI_DEFAULTS if open_mpi else {}) | dict(os.environ)
    if sys.stderr.isatty():
        environment[TERMINAL_WIDTH] = str(shutil.get_terminal_size().columns)
    return [program, "-n", str(ranks)], environment


def become_launcher(ranks: int, arguments: Sequence[str]) -> NoReturn:
    """Replace this process with a launcher running `mpitrain ARGUMENTS` on `ranks` ranks."""
    command, environment = launcher(ranks)
    # -P keeps a folder named like one of our dependencies from shadowing it.
    os.execve(
        command[0], [*command, sys.executable, "-P", "-m", "mpitrain", *arguments], environment
    )
