"""A GPU emulated on the CPU, for tests. Its folder goes on the path in place of NVIDIA's packages.

It is stricter than a GPU where it can be. Queued work runs as late as possible, threads run in a
changing order, and stray writes, misaligned loads and mistyped arguments are errors.
"""
