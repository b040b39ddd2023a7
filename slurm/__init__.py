"""SLURM: batch scripts to copy, filling one in for a job, and requeueing from inside it."""
