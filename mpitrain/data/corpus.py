"""Opens the text that a job names."""

from pathlib import Path

from mpitrain.config import Count, Table
from mpitrain.data.text import Text, read_bytes


class CorpusKeys(Table):
    path: str
    # Validation stops growing here, so that a large corpus is not scored for hours.
    validation_tokens: Count = 4_000_000


def open_corpus(keys: CorpusKeys, context: int) -> Text:
    path = Path(keys.path)
    return Text(read_bytes(path), 256, context, keys.validation_tokens, path)
