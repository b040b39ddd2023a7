"""Tokens in memory or in mapped files, read as one run."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpitrain.data.sources import size_and_age, unreadable
from mpitrain.data.tokenizer import Tokenizer
from mpitrain.errors import InputError

# A map holds its file open, and a process may usually hold only 1,024.
_MAPPED_AT_ONCE = 128
_SCANNED_AT_ONCE = 1 << 22


class Span(NamedTuple):
    """The tokens of one file, which are mapped from `offset` on unless they are `loaded`."""

    path: Path
    length: int
    dtype: np.dtype
    offset: int = 0
    loaded: np.ndarray | None = None

    @property
    def end(self) -> int:
        return self.offset + self.length * self.dtype.itemsize

    def is_whole(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.end

    def require_whole(self, promiser: str) -> "Span":
        if (size := size_and_age(self.path)[0]) != self.end:
            raise InputError(
                f"{self.path} is {'cut off' if size < self.end else 'too long'}: it ends at byte "
                f"{size:,}, and {promiser} promises {self.length:,} tokens in {self.end:,} bytes"
            )
        return self

    def array(self) -> np.ndarray:
        if self.loaded is not None:
            return self.loaded
        try:
            return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.length))
        except (OSError, ValueError) as error:
            raise unreadable(self.path, error) from error


class Tokens:
    """Every token that is read is checked, since a kernel would index past its table."""

    def __init__(self, spans: Sequence[Span], vocabulary: int, advice: str = "") -> None:
        self.spans = spans = [span for span in spans if span.length]
        self.vocabulary, self._advice = vocabulary, advice
        self._starts = [0, *itertools.accumulate(span.length for span in spans)]
        self._array = functools.lru_cache(_MAPPED_AT_ONCE)(lambda index: spans[index].array())
        self._may_stray = any(np.iinfo(span.dtype).max >= vocabulary for span in spans)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            index = bisect.bisect(self._starts, start) - 1
            first = self._starts[index]
            part = self._array(index)[start - first : stop - first]
            if self._may_stray and part.max() >= self.vocabulary:
                raise self._stray(self.spans[index], start - first, part)
            start += len(part)
            parts.append(part if start == stop else part.copy())  # a view would hold the file open
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def largest(self, among_first: int | None = None) -> int:
        end = min(len(self), among_first or len(self))
        starts = range(0, end, _SCANNED_AT_ONCE)
        runs = (self.read(start, min(end, start + _SCANNED_AT_ONCE)) for start in starts)
        return max((int(run.max()) for run in runs), default=0)

    def check(self, count: int) -> None:
        """Look at the first tokens now, rather than meet a wrong vocabulary in mid-run."""
        if self._may_stray:
            self.largest(count)

    def fingerprint(self, pieces: int = 256, length: int = 65_536) -> str:
        """Hashes all of a small corpus, and evenly spaced pieces of a large one."""
        digest = hashlib.sha256(str(len(self)).encode())
        for start in range(0, len(self), max(length, len(self) // pieces)):
            digest.update(self.read(start, min(len(self), start + length)).data)
        return digest.hexdigest()

    def _stray(self, span: Span, first: int, part: np.ndarray) -> InputError:
        index = int(np.argmax(part >= self.vocabulary))
        byte = span.offset + (first + index) * part.itemsize
        return InputError(
            f"{span.path} has the id {part[index]:,} at token {first + index:,} (byte {byte:,}), "
            f"outside the vocabulary of {self.vocabulary:,}{self._advice}"
        )


class Corpus(NamedTuple):
    tokens: Tokens
    # The validation files that it came with, if any.
    held_out: Tokens | None
    tokenizer: Tokenizer | None
