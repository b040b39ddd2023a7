"""Figures of runs and tunings, and the page that gathers them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpitrain.report.page import write_report

__all__ = ["write_report"]


def __getattr__(name: str) -> Any:
    # On demand, so that those who only want `style` load nothing of runs.
    if name == "write_report":
        from mpitrain.report.page import write_report

        return write_report
    raise AttributeError(f"module 'mpitrain.report' has no attribute {name!r}")
