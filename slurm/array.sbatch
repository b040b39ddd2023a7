#!/bin/bash
# Trains each run of an experiment as a task of its own:  sbatch --array=0-11 array.sbatch FILE
# `mpitrain experiment FILE --list` numbers the runs, and `--table` sums them up afterwards.
#SBATCH --job-name=mpitrain
#SBATCH --array=0-2
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=1:00:00
# Near the time limit the ranks are told to save, and the task requeues itself into the same log.
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -e

# Load your modules and your virtual environment here. With Open MPI, use --mpi=pmix.
# Without `exec`, the signal would end this shell and never reach the ranks.
exec srun --mpi=pmi2 --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    mpitrain experiment "$@" --only "$SLURM_ARRAY_TASK_ID"
