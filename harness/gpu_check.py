"""Checks mpitrain on this machine's GPU, in under 8 minutes and with no network.

It carries on past a failure, and leaves one report in Markdown.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from harness.ranks import ROOT, descendants

# The second by which each stage must be over. What one leaves unused goes to the next.
DEADLINES = (30, 240, 320, 460)
SECONDS_TO_DIE = 4
LINES_OF_OUTPUT = 400
# These run as checks of their own.
NAMED_TESTS = {
    "The quickstart on 2 ranks": "tests/cuda/test_training.py::test_the_quickstart",
    "`Rounds` on a CuPy array": "tests/cuda/test_training.py::test_rounds_in_a_users_own_loop",
    "`Rounds` on a CUDA module": "tests/test_torch.py",
}
WITHOUT_A_GPU = {"tests/cuda/test_compile.py"}


class Check(NamedTuple):
    name: str
    arguments: list  # of Python
    # What the output must hold besides an exit code of 0, so that skipping it all is no pass.
    proof: str
    is_shown: bool = False


class Outcome(NamedTuple):
    check: Check
    verdict: str
    seconds: float
    output: str


def run(check, deadline, env):
    start = time.monotonic()
    if start >= deadline:
        return Outcome(check, "FAILED: no time was left for it", 0, "")
    # A file, since a pipe would stay open as long as any rank outlives its launcher.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, check.arguments)],
            cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            start_new_session=True,
        )  # fmt: skip
        try:
            code = process.wait(deadline - start)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            _end(process)
        log.seek(0)
        output = log.read()
    proof = re.search(check.proof, output)
    if code is None:
        verdict = "FAILED: out of time"
    elif code or not proof:
        verdict = f"FAILED: exit code {code}" if code else "FAILED: nothing was checked"
    else:
        verdict = f"ok: {proof[0].strip()}"
    return Outcome(check, verdict, time.monotonic() - start, output)


def _end(process):
    """End a check and all that it started, which would otherwise keep hold of the GPU."""
    if process.poll() is None:
        family = [process.pid, *descendants(process.pid)]
        for number in (signal.SIGTERM, signal.SIGKILL):
            for pid in family:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_DIE / 2)


def tests(is_rehearsal):
    """One check for each file, so that a fault on the device spoils no other file's tests."""
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu"]
    proof = r"\d+ passed(, \d+ skipped)?"
    named = dict(NAMED_TESTS)
    if is_rehearsal:  # the emulator is too slow for these two, and has no PyTorch
        named = {name: test for name, test in named.items() if "own_loop" in test}
        pytest += ["-k", "not two_billion and not width_of_gpt2"]
    checks = [Check(name, [*pytest, test], proof) for name, test in named.items()]
    others = [f"--deselect={test}" for test in NAMED_TESTS.values()]
    files = {str(file.relative_to(ROOT)) for file in ROOT.glob("tests/cuda/test_*.py")}
    for name in sorted(files - WITHOUT_A_GPU):
        checks.append(Check(f"`{name}`", [*pytest, *others, name], proof))
    return checks


def stages(is_rehearsal):
    part = ["-m", "harness.gpu_check_parts"]
    gpt2 = [*part, "small-gpt2" if is_rehearsal else "gpt2"]
    step = ["-m", "benchmarks.step", "--device", "cuda", "--only"]
    if is_rehearsal:
        step += ["-1", "--modes", "eager", "--peer-device", "cpu", "--seconds", "0.1"]
    else:  # autotuning would take all the time that there is
        step += ["0", "--modes", "default", "reduce-overhead"]
    return [
        [Check("The machine", [*part, "machine"], r"ready on .*", True)],
        tests(is_rehearsal),
        [Check("100 steps of GPT-2 124M", gpt2, r"loss fell .*", True)],
        [Check("The step beside `torch.compile`", step, r"\*\*[\d.]+\*\*", True)],
    ]


def report(outcomes, total, is_rehearsal):
    failed = [each for each in outcomes if each.verdict.startswith("FAILED")]
    lines = ["# GPU check", ""]
    if is_rehearsal:
        lines += ["A rehearsal with small models on the emulator. It says nothing of any GPU.", ""]
    lines += [f"{len(outcomes) - len(failed)} of {total} checks passed.", ""]
    lines += ["| Check | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.check.name} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        if each in failed or each.check.is_shown:
            kept = each.output.splitlines()[-LINES_OF_OUTPUT:]
            lines += ["", f"## {each.check.name}", "", *(f"    {line}" for line in kept)]
    return "\n".join(lines) + "\n"


def run_all(stages, deadlines, env, publish):
    """A stage's checks run at the same time. `publish` gets the outcomes so far after each."""
    start, outcomes = time.monotonic(), []
    with ThreadPoolExecutor(max(1, min(8, len(os.sched_getaffinity(0)) // 2))) as pool:
        for checks, seconds in zip(stages, deadlines, strict=True):
            for started in [pool.submit(run, each, start + seconds, env) for each in checks]:
                outcomes.append(outcome := started.result())
                print(f"{outcome.check.name}: {outcome.verdict}", flush=True)
                publish(outcomes)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), help="the report")
    parser.add_argument("--emulated", action="store_true", help="rehearse without a GPU")
    arguments = parser.parse_args()
    rehearsal = arguments.emulated
    paths = [ROOT / "tests/cuda/emulator"] * rehearsal + [ROOT, os.environ.get("PYTHONPATH")]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "CI": "true",  # so that a missing MPI launcher fails a test, which it would otherwise skip
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "4",  # several checks share the cores
    }

    checks = stages(rehearsal)

    def publish(outcomes):
        arguments.out.write_text(report(outcomes, sum(map(len, checks)), rehearsal))

    publish([])  # a report that cannot be written should show now
    deadlines = [seconds * (10 if rehearsal else 1) for seconds in DEADLINES]
    outcomes = run_all(checks, deadlines, env, publish)
    print(f"The report is in {arguments.out}")
    return any(each.verdict.startswith("FAILED") for each in outcomes)


if __name__ == "__main__":
    sys.exit(main())
