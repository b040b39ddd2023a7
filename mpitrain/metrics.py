"""`metrics.jsonl`: a line for each step."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpitrain.files import writing


def read(path: Path) -> Iterator[dict[str, Any]]:
    """The records so far, of a run that may still be writing."""
    return (record for record, _ in _records_and_lengths(path))


def _records_and_lengths(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                return
            if line.endswith(b"\n"):
                yield record, len(line)


class MetricsLog:
    """Appends to the file, after dropping the steps beyond `steps` that are about to be redone."""

    def __init__(self, path: Path, steps: int) -> None:
        self._path = path
        kept = sum(n for record, n in _records_and_lengths(path) if record["step"] <= steps)
        with writing(path):
            self._file = path.open("ab", buffering=0)
            self._file.truncate(kept)

    def write(self, records: list[dict[str, Any]]) -> None:
        with writing(self._path):
            self._file.write("".join(json.dumps(record) + "\n" for record in records).encode())

    def close(self) -> None:
        self._file.close()
