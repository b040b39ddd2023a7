"""The GPU check goes on after any failure, and counts nothing as passed that did not run."""

import os
import re
import subprocess
import sys
from pathlib import Path

from harness import gpu_check
from harness.gpu_check import Check
from harness.ranks import ROOT, wait_until

# Its child is in a session of its own, as a launcher that a test has started is.
HANGS = """
import subprocess, time
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
time.sleep(600)
"""


def test_each_way_of_failing_is_reported_and_the_rest_still_runs():
    def check(program):
        return Check("a check", ["-S", "-c", program], r"\d+ passed")

    stages = [
        [check(HANGS)],
        [check("print('1 passed')")],
        [check("raise KeyError('the cause')"), check("print('3 skipped')")],
        [check("print('2 passed')")],
    ]
    outcomes = gpu_check.run_all(stages, [2, 0, 200, 200], os.environ, lambda _: None)
    assert [each.verdict for each in outcomes] == [
        "FAILED: out of time",
        "FAILED: no time was left for it",
        "FAILED: exit code 1",
        "FAILED: nothing was checked",
        "ok: 2 passed",
    ]
    text = gpu_check.report(outcomes, 5, is_rehearsal=False)
    assert "1 of 5 checks passed" in text and "KeyError: 'the cause'" in text

    def has_ended():
        try:
            return Path(f"/proc/{int(outcomes[0].output)}/cmdline").read_text() == ""
        except OSError:
            return True

    wait_until(has_ended, timeout=30)


def test_it_checks_just_the_files_in_which_pytest_finds_gpu_tests():
    """Any other would select no test, and so fail on every machine."""
    files = {check.arguments[-1].partition("::")[0] for check in gpu_check.tests(False)}
    command = [sys.executable, "-m", "pytest", "--collect-only", "-qq", "-m", "gpu", "tests/cuda"]
    listed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert files - {"tests/test_torch.py"} == set(re.findall(r"^tests/\S+?\.py", listed, re.M))


def test_the_tests_that_it_names_exist():
    for test in gpu_check.NAMED_TESTS.values():
        file, _, name = test.partition("::")
        assert re.search(rf"def {name}\(" if name else "mark.gpu", (ROOT / file).read_text())
    assert gpu_check.DEADLINES[-1] + gpu_check.SECONDS_TO_DIE < 8 * 60
