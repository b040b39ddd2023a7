"""Draws training windows from a corpus, and deals its held-out part among the ranks."""

import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mpitrain.data.base import Batch, Dataset
from mpitrain.data.tokens import Corpus, Tokens
from mpitrain.errors import InputError
from mpitrain.ops.base import IGNORED

BLOCK = 4096
BLOCKS_PER_CYCLE = 20  # the last of which is held out
_CHECKED_AT_START = 1 << 26


class Text(Dataset):
    """Validates on the corpus's own validation files, or else on every twentieth block.

    Either way training skips a gap, which may be empty, at the same place in each `cycle` tokens.
    """

    def __init__(self, corpus: Corpus, context: int, validation_tokens: int, path: Path) -> None:
        self.tokens, held_out, self.tokenizer = corpus
        self.classes, self.context, self.shape = self.tokens.vocabulary, context, (context,)
        self._most_scored = validation_tokens
        length = len(self.tokens)
        self.tokens.check(_CHECKED_AT_START)
        self.fingerprint = self.tokens.fingerprint()
        if held_out is None:
            self._require(BLOCKS_PER_CYCLE * (context + 1), path)
            block = max(context + 1, min(BLOCK, length // BLOCKS_PER_CYCLE))
            cycle = BLOCKS_PER_CYCLE * block
            self._train_around(cycle - block, cycle, cycle)
            ends = cycle * (1 + _evenly(validation_tokens // block, length // cycle))
            self._score(self.tokens, ends - block, ends)
        else:
            if held_out is not self.tokens:  # which is only for measuring
                self._require(context + 1, path)
                held_out.check(_CHECKED_AT_START)
                self.fingerprint += held_out.fingerprint()
            if len(held_out) < 2:
                raise InputError(f"there is nothing to validate on in {path}: it needs two tokens")
            self._train_around(length, length, length)
            self._score_span(held_out, 0, len(held_out))

    @property
    def validation_targets(self) -> int:
        return int((self._ends - self._starts - 1).sum())

    @property
    def description(self) -> str:
        scored = self.validation_targets
        kind = self.tokenizer or f"a vocabulary of {self.classes:,}"
        return f"{len(self.tokens):,} tokens ({kind}), and {scored:,} targets to validate on"

    def holding_out(self, start: int, stop: int) -> "Text":
        """The same tokens, with only those from `start` to `stop` held out."""
        fold = copy.copy(self)
        fold._train_around(start, stop, len(self.tokens))
        fold._score_span(self.tokens, start, stop)
        return fold

    def batch(self, seed: int, step: int, rank: int, ranks: int, size: int) -> Batch:
        drawn = np.random.default_rng((seed, step, rank)).integers(self._windows, size=size)
        windows = np.empty((size, self.context + 1), np.int32)
        for window, number in zip(windows, drawn.tolist(), strict=True):
            cycles, offset = divmod(number, self._windows_in_cycle)
            if offset >= self._before_gap:
                offset += self._gap_stop - self._before_gap
            start = cycles * self._cycle + offset
            window[:] = self.tokens.read(start, start + len(window))
        return Batch(windows[:, :-1].copy(), windows[:, 1:].copy())

    def validation(self, rank: int, ranks: int, size: int) -> Iterator[Batch]:
        # Neighbouring windows share one token: the last target of one is the next's first input.
        counts = -(-(self._ends - self._starts - 1) // self.context)
        firsts = np.cumsum(counts) - counts
        mine = range(rank, counts.sum(), ranks)
        for taken in range(0, len(mine), size):
            inputs = np.zeros((size, self.context), np.int32)
            targets = np.full_like(inputs, IGNORED)
            for row, number in enumerate(mine[taken : taken + size]):
                block = np.searchsorted(firsts, number, "right") - 1
                start = int(self._starts[block] + (number - firsts[block]) * self.context)
                window = self._scored.read(start, min(start + self.context + 1, self._ends[block]))
                inputs[row, : len(window) - 1] = window[:-1]
                targets[row, : len(window) - 1] = window[1:]
            yield Batch(inputs, targets)

    def _require(self, shortest: int, path: Path) -> None:
        if len(self.tokens) < shortest:
            raise InputError(
                f"the corpus {path} is too short: it has {len(self.tokens):,} tokens, "
                f"and model.context = {self.context} needs at least {shortest:,}"
            )

    def _train_around(self, gap_start: int, gap_stop: int, cycle: int) -> None:
        """Count the places where a window may start: any that keeps it clear of the gap."""
        self._cycle, self._gap_stop = cycle, gap_stop
        self._before_gap = max(0, gap_start - self.context)
        self._windows_in_cycle = self._before_gap + max(0, cycle - gap_stop - self.context)
        cycles, rest = divmod(len(self.tokens), cycle)
        in_the_rest = min(max(0, rest - self.context), self._before_gap)
        self._windows = cycles * self._windows_in_cycle + in_the_rest

    def _score_span(self, tokens: Tokens, start: int, stop: int) -> None:
        """All of a span, or if that is too much, windows spread evenly through it."""
        windows = -(-(stop - start - 1) // self.context)
        if stop - start - 1 <= self._most_scored:
            self._score(tokens, np.array([start]), np.array([stop]))
        else:
            starts = start + self.context * _evenly(self._most_scored // self.context, windows)
            self._score(tokens, starts, np.minimum(starts + self.context + 1, stop))

    def _score(self, tokens: Tokens, starts: np.ndarray, ends: np.ndarray) -> None:
        self._scored, self._starts, self._ends = tokens, starts, ends


def _evenly(wanted: int, count: int) -> np.ndarray:
    """Up to `wanted` of the numbers below `count`, and at least one."""
    chosen = min(count, max(1, wanted))
    return np.arange(chosen, dtype=np.int64) * count // chosen
