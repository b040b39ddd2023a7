"""Turns text into tokens and back: as UTF-8 bytes, or with a Hugging Face tokenizer."""

import functools
import itertools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpitrain.data import hub
from mpitrain.errors import InputError, needs_extra

FILE = "tokenizer.json"
# What the common families call the token between documents.
_SEPARATORS = (
    "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "</s>", "<eos>", "[EOS]", "[SEP]",
)  # fmt: skip


class Piece(NamedTuple):
    """Part of a document, short enough to tokenize at once."""

    text: str
    # Whether it starts its document, rather than being cut from the piece before.
    opens: bool


class Tokenizer(ABC):
    # Each token's id, and the text of a tokenizer.json that gives those ids.
    ids: dict[str, int]
    definition: str

    @functools.cached_property
    def size(self) -> int:
        return max(self.ids.values(), default=0) + 1

    @functools.cached_property
    def separator(self) -> str | None:
        return next((token for token in _SEPARATORS if token in self.ids), None)

    @property
    def separator_id(self) -> int | None:
        return self.ids[self.separator] if self.separator else None

    @functools.cached_property
    def between(self) -> list[int]:
        """What stands between two documents."""
        return [self.ids[self.separator]] if self.separator else self.encode("\n\n")

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.size - 1).newbyteorder("<")

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether an id means the same to both, however their files are laid out."""
        return self.ids == other.ids

    def __str__(self) -> str:
        return f"a tokenizer of {self.size:,} tokens"

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def encode_pieces(self, pieces: Sequence[Piece]) -> np.ndarray:
        """One run of tokens, with `between` before each document."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...


class Bytes(Tokenizer):
    """A token for each byte. UTF-8 never uses 255, so that one separates documents."""

    def __init__(self) -> None:
        # Byte-level tokenizer files spell the invisible bytes with the letters from U+0100 on.
        stand_ins = map(chr, itertools.count(256))
        spellings = [
            letter if letter.isprintable() and letter != " " else next(stand_ins)
            for letter in map(chr, range(255))
        ]
        self.ids = {token: n for n, token in enumerate([*spellings, _SEPARATORS[0]])}
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        self.definition = json.dumps(
            {
                "version": "1.0",
                "added_tokens": [],
                "pre_tokenizer": level,
                "decoder": level,
                "model": {"type": "BPE", "vocab": self.ids, "merges": []},
            }
        )

    def __str__(self) -> str:
        return "bytes"

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_pieces(self, pieces: Sequence[Piece]) -> np.ndarray:
        parts = (b"\xff" * opens + text.encode() for text, opens in pieces)
        return np.frombuffer(b"".join(parts), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < 255).decode(errors="replace")


BYTES = Bytes()


class HuggingFace(Tokenizer):
    def __init__(self, definition: str, origin: object) -> None:
        with needs_extra("data"):
            import tokenizers

        try:
            self._library = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"the tokenizer of {origin} cannot be read: {error}") from error
        # Some files ask for these, which would silently cut or pad every document.
        self._library.no_truncation()
        self._library.no_padding()
        self.definition, self.ids = definition, self._library.get_vocab()
        # SentencePiece's kind puts a space before any text, so a cut must give one up.
        self._adds_a_space = self.encode("a a") != self.encode("a") + self.encode(" a")

    def encode(self, text: str) -> list[int]:
        return self._encode([text])[0]

    def encode_pieces(self, pieces: Sequence[Piece]) -> np.ndarray:
        texts = [
            text.removeprefix(" ") if self._adds_a_space and not opens else text
            for text, opens in pieces
        ]
        tokens: list[int] = []
        for piece, ids in zip(pieces, self._encode(texts), strict=True):
            tokens += self.between * piece.opens
            tokens += ids
        return np.fromiter(tokens, self.dtype, len(tokens))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._library.decode(list(tokens))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        try:
            encodings = self._library.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode this text: {error}") from error
        return [encoding.ids for encoding in encodings]


def from_definition(definition: str, origin: object) -> Tokenizer:
    """The tokenizer that the text of a tokenizer.json describes. Messages name its `origin`."""
    if definition == BYTES.definition:
        return BYTES
    tokenizer = HuggingFace(definition, origin)
    return BYTES if tokenizer.agrees_with(BYTES) else tokenizer


def load_tokenizer(name: str) -> Tokenizer:
    """From the word bytes, a tokenizer.json, or the folder or hub repository that holds one."""
    if name.lower() == "bytes":
        return BYTES
    path = Path(name) if os.path.isfile(name) else hub.fetch(name, FILE)
    if path is None:
        raise InputError(f"{name} has no {FILE}")
    try:
        return from_definition(path.read_text(encoding="utf-8-sig"), path)
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path} as a {FILE}: {error}") from error
