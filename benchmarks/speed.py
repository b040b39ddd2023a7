"""Reruns the speed benchmarks, and writes their tables into docs/speed.md."""

import argparse
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from mpitrain.comm.launch import launcher

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/speed.md"

# Each table's number of ranks, if it needs a launcher, and its module with any arguments.
TABLES = {
    "gpt": (None, "step"),
    "classifiers": (None, "step_classifiers"),
    "gpu": (None, "step --device cuda"),
    "round-end": (2, "round_end"),
    "interfaces": (None, "interfaces"),
    "recipe": (None, "recipe"),
}


def measure(name):
    ranks, module = TABLES[name]
    start, environment = launcher(ranks) if ranks else ([], None)
    command = [*start, sys.executable, "-m", *f"benchmarks.{module}".split()]
    return subprocess.check_output(command, env=environment, cwd=ROOT, text=True).strip()


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = (
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "numba", "scipy")
    )
    cores = len(os.sched_getaffinity(0))
    return f"Measured on {cores} cores of an {processor[1]}, with {', '.join(versions)}."


def publish(name, text):
    """Replace what stands between the page's two marks for `name`."""
    print(text, end="\n\n", flush=True)
    before, _, rest = PAGE.read_text().partition(start := f"<!-- {name} -->")
    _, _, after = rest.partition(end := f"<!-- /{name} -->")
    PAGE.write_text(f"{before}{start}\n{text}\n{end}{after}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)}; by default, all")
    possible = [name for name in TABLES if name != "gpu" or shutil.which("nvidia-smi")]
    for name in parser.parse_args().tables or possible:
        publish(name, measure(name))
    publish("machine", machine())


if __name__ == "__main__":
    main()
