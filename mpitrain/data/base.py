"""What the trainer needs of data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpitrain.data.tokenizer import Tokenizer
from mpitrain.ops import Array


class Batch(NamedTuple):
    """Examples along the first axis. Targets are int32, and IGNORED where there is none."""

    inputs: Array
    targets: Array


class Dataset(ABC):
    """Batches are pure functions of their arguments, so data has no state to save."""

    # How many values a target can take: the vocabulary, for text.
    classes: int
    # Of one example's inputs.
    shape: tuple[int, ...]
    # For text, if it is known what the tokens stand for.
    tokenizer: Tokenizer | None = None
    # For labelled examples, what each class is called.
    names: Sequence[str] = ()
    # Changes when the contents do, so that a run never resumes on other data.
    fingerprint: str

    @abstractmethod
    def batch(self, seed: int, step: int, rank: int, ranks: int, size: int) -> Batch:
        """The training examples of one rank at one step, on the host."""

    @abstractmethod
    def validation(self, rank: int, ranks: int, size: int) -> Iterator[Batch]:
        """This rank's share of the held-out examples, in full batches. Each target comes once."""
