"""Experiments: a file of jobs, seeds and rank counts, run and tabulated by one command."""
