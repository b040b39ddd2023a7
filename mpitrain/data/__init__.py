"""The `[data]` table, and the data it names."""

from pathlib import Path

from mpitrain.config import Count, Table
from mpitrain.data.base import Batch, Dataset
from mpitrain.data.text import Text, read_bytes

__all__ = ["Batch", "DataConfig", "Dataset"]


class DataConfig(Table):
    path: str
    # Validation stops growing here, so that a large corpus is not scored for hours.
    validation_tokens: Count = 4_000_000

    def load(self, window: int | None) -> Dataset:
        assert window is not None
        path = Path(self.path)
        return Text(read_bytes(path), 256, window, self.validation_tokens, path)
