"""A corpus as one run of tokens, with every twentieth block held out."""

import bz2
import gzip
import hashlib
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from mpitrain.data.base import Batch, Dataset
from mpitrain.errors import InputError
from mpitrain.ops.base import IGNORED

BLOCK = 4096
BLOCKS_PER_CYCLE = 20  # the last of which is held out

_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".xz": lzma.decompress,
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
}


def read_bytes(path: Path) -> np.ndarray:
    """A file's bytes: mapped if it is plain, in memory if it is compressed."""
    try:
        if decompress := _DECOMPRESSORS.get(path.suffix.lower()):
            return np.frombuffer(decompress(path.read_bytes()), np.uint8)
        if path.stat().st_size == 0:
            return np.zeros(0, np.uint8)
        return np.asarray(np.memmap(path, np.uint8, "r"))
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the corpus {path}: {cause}") from error


class Text(Dataset):
    def __init__(
        self, tokens: np.ndarray, vocabulary: int, context: int, validation_tokens: int, path: Path
    ) -> None:
        shortest = BLOCKS_PER_CYCLE * (context + 1)
        if len(tokens) < shortest:
            raise InputError(
                f"the corpus {path} is too short: it has {len(tokens):,} tokens, "
                f"and model.context = {context} needs at least {shortest:,}"
            )
        self.tokens, self.classes, self.context = tokens, vocabulary, context
        self.fingerprint = _fingerprint(tokens)
        self._block = max(context + 1, min(BLOCK, len(tokens) // BLOCKS_PER_CYCLE))
        self._cycle = BLOCKS_PER_CYCLE * self._block
        self._cycles, rest = divmod(len(tokens), self._cycle)
        # A training window may start anywhere that keeps it clear of the held-out block.
        self._starts_per_cycle = self._cycle - self._block - context
        last_starts = min(max(rest - context, 0), self._starts_per_cycle)
        self._starts = self._cycles * self._starts_per_cycle + last_starts
        self._scored_blocks = min(self._cycles, max(1, validation_tokens // self._block))
        self._window = np.arange(context + 1)

    def batch(self, seed: int, step: int, rank: int, ranks: int, size: int) -> Batch:
        drawn = np.random.default_rng((seed, step, rank)).integers(self._starts, size=size)
        cycle, offset = np.divmod(drawn, self._starts_per_cycle)
        return self._examples((cycle * self._cycle + offset)[:, None] + self._window)

    def validation(self, rank: int, ranks: int, size: int) -> Iterator[Batch]:
        cycles = np.arange(self._scored_blocks) * self._cycles // self._scored_blocks
        block_ends = (cycles + 1) * self._cycle
        offsets = np.arange(-self._block, -1, self.context)
        starts = np.add.outer(block_ends, offsets).ravel()[rank::ranks]
        ends = np.repeat(block_ends, len(offsets))[rank::ranks]
        for first in range(0, len(starts), size):
            # Short batches are filled out with windows that end before they start.
            start, end = np.zeros((2, size, 1), np.int64)
            count = min(size, len(starts) - first)
            start[:count, 0], end[:count, 0] = starts[first:][:count], ends[first:][:count]
            places = start + self._window
            batch = self._examples(np.where(places < end, places, 0))
            batch.targets[places[:, 1:] >= end] = IGNORED
            yield batch

    def _examples(self, places: np.ndarray) -> Batch:
        windows = self.tokens[places]
        return Batch(windows[:, :-1].astype(np.int32), windows[:, 1:].astype(np.int32))


def _fingerprint(tokens: np.ndarray, pieces: int = 256, length: int = 65_536) -> str:
    """Hashes all of a small corpus, and evenly spaced pieces of a large one."""
    digest = hashlib.sha256(str(len(tokens)).encode())
    for start in range(0, len(tokens), max(length, len(tokens) // pieces)):
        digest.update(tokens[start : start + length].data)
    return digest.hexdigest()
