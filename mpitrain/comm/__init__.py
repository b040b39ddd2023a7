"""Everything that talks to MPI. No other package imports mpi4py."""
