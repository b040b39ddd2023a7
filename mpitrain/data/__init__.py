"""The `[data]` table, and the data it names."""

from mpitrain.data.arrays import ArrayKeys, open_arrays
from mpitrain.data.base import Batch, Dataset
from mpitrain.data.corpus import CorpusKeys, open_corpus
from mpitrain.data.labelled import Labelled
from mpitrain.errors import InputError

__all__ = ["Batch", "DataConfig", "Dataset", "Labelled"]


class DataConfig(ArrayKeys, CorpusKeys):
    def load(self, window: int | None) -> Dataset:
        """Text in windows of this many tokens, or labelled arrays for a model that has none."""
        if window is None:
            return open_arrays(self)
        for key in ArrayKeys.model_fields:
            if key not in CorpusKeys.model_fields and getattr(self, key) is not None:
                raise InputError(f"data.{key} is for labelled arrays, and this model reads text")
        return open_corpus(self, window)
