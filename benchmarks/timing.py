"""Times rivals in turns, so that a machine's drift falls on all of them alike."""

import statistics
import time


def side_by_side(steps, seconds=2.0, turns=5, wait=lambda: None):
    """The median seconds a call of each function in the dict `steps`, given `seconds` each.

    `wait` must return once the work that the functions have queued is done.
    """

    def mean_of(step, calls):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        wait()
        return (time.perf_counter() - start) / calls

    for step in steps.values():
        mean_of(step, 3)  # compiles, and fills caches
    calls = {
        name: max(1, round(seconds / turns / mean_of(step, 1))) for name, step in steps.items()
    }
    times = {name: [] for name in steps}
    for _ in range(turns):
        for name, step in steps.items():
            time.sleep(0.02)  # the last rival's threads spin for a while before they sleep
            times[name].append(mean_of(step, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def table(header, rows):
    """Print Markdown."""
    print(f"| {header} |\n|{'---|' * (header.count('|') + 1)}", flush=True)
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
