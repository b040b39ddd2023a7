"""Numbers and settings as the page writes them."""

import json
from typing import Any

NOTHING = "–"


def setting(value: Any) -> str:
    """As a job file has it, but for the quotes around a word."""
    if value is None:
        return NOTHING
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def number(value: Any, pattern: str) -> str:
    return format(value, pattern) if isinstance(value, int | float) else NOTHING


def duration(seconds: Any) -> str:
    return _in_units(seconds, {"s": 1, "min": 60, "h": 3600}, smallest=2)


def size(count: Any) -> str:
    return _in_units(count, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12}, smallest=1)


def _in_units(value: Any, units: dict[str, float], smallest: int) -> str:
    """In the largest unit that leaves at least `smallest` of it."""
    if not isinstance(value, int | float):
        return NOTHING
    name = [name for name, unit in units.items() if unit == 1 or value >= smallest * unit][-1]
    return f"{value / units[name]:,.{name != 'B':d}f} {name}"
