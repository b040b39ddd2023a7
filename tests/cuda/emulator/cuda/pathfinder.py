"""Stands in for NVIDIA's finder of libraries."""

loaded = set()


def load_nvidia_dynamic_lib(libname):
    loaded.add(libname)
