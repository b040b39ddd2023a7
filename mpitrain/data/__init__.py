"""The `[data]` table, and the data it names."""

from mpitrain.data.base import Batch, Dataset
from mpitrain.data.corpus import CorpusKeys, open_corpus

__all__ = ["Batch", "DataConfig", "Dataset"]


class DataConfig(CorpusKeys):
    def load(self, window: int | None) -> Dataset:
        assert window is not None
        return open_corpus(self, window)
