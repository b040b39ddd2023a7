"""Reads the token files of nanoGPT, which are bare, and of llm.c, which have a header."""

import re
from pathlib import Path

import numpy as np

from mpitrain.data.sources import size_and_age, unreadable
from mpitrain.data.tokenizer import Tokenizer
from mpitrain.data.tokens import Corpus, Span, Tokens
from mpitrain.errors import InputError

GPT2_VOCABULARY = 50_257
_HEADER_BYTES = 1024
# By llm.c's magic number: the version, a token's type and the vocabulary.
_HEADERS = {20240520: (1, "<u2", GPT2_VOCABULARY), 20240801: (7, "<u4", 128_256)}
_NOT_TOKENS = {20240326: "a model", 20240328: "a tokenizer", 20240522: "multiple-choice questions"}
_NAME = re.compile(r"(.*)(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_ADVICE = ": set data.tokenizer or data.vocabulary"


def find_bin_files(path: Path) -> list[Path]:
    """Those that a file, a folder or a pattern names."""
    if path.is_dir():
        return sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == ".bin")
    if path.suffix.lower() != ".bin":
        return []
    return [path] if path.exists() else sorted(path.parent.glob(path.name)) or [path]


def open_bin_files(
    files: list[Path], tokenizer: Tokenizer | None, vocabulary: int | None, dtype: str | None
) -> Corpus:
    training = _of_split("train", files) or _of_split(None, files)
    held_out = training and (_validation_beside(training) or _of_split("val", files))
    training = training or files
    vocabulary = vocabulary or (tokenizer.size if tokenizer else None)
    dtype = dtype or ("uint32" if vocabulary and vocabulary > 1 << 16 else None)
    opened = {file: _open(file, dtype) for file in training + held_out}
    usual = {vocabulary for _, vocabulary in opened.values() if vocabulary}
    if len(usual) > 1:
        raise InputError(f"{files[0].parent} mixes llm.c's files for GPT-2 and for Llama 3")
    spans = {file: span for file, (span, _) in opened.items()}
    if not (vocabulary or usual) and (files[0].parent / "meta.pkl").exists():
        # It holds the alphabet, but opening a pickle can run any code. The tokens tell its size.
        vocabulary = Tokens(list(spans.values()), 2**31).largest() + 1
    vocabulary = vocabulary or max(usual, default=GPT2_VOCABULARY)

    def joined(files: list[Path]) -> Tokens:
        return Tokens([spans[file] for file in files], vocabulary, _ADVICE)

    return Corpus(joined(training), joined(held_out) if held_out else None, tokenizer)


def _set_and_split(file: Path) -> tuple[str | None, str | None]:
    """Such as "fineweb_" and "val", from fineweb_val_000000.bin."""
    match = _NAME.match(file.stem.lower())
    return (match[1], match[2]) if match else (None, None)


def _of_split(split: str | None, files: list[Path]) -> list[Path]:
    return [file for file in files if _set_and_split(file)[1] == split]


def _validation_beside(training: list[Path]) -> list[Path]:
    wanted = {(_set_and_split(file)[0], "val") for file in _of_split("train", training)}
    return [file for file in find_bin_files(training[0].parent) if _set_and_split(file) in wanted]


def _open(path: Path, dtype: str | None) -> tuple[Span, int | None]:
    """The file's tokens, and the vocabulary that its header implies."""
    size = size_and_age(path)[0]
    try:
        with path.open("rb") as file:
            head = file.read(8 * _HEADER_BYTES)
    except OSError as error:
        raise unreadable(path, error) from error
    magic, version, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<u4").tolist()
    if magic in _NOT_TOKENS:
        raise InputError(f"{path} holds {_NOT_TOKENS[magic]} for llm.c, not a run of tokens")
    if magic not in _HEADERS:
        return _bare(path, size, head, dtype), None
    known, kind, vocabulary = _HEADERS[magic]
    if version != known:
        raise InputError(f"{path} is in llm.c's format {version}, and mpitrain reads {known}")
    return Span(path, count, np.dtype(kind), _HEADER_BYTES).require_whole("its header"), vocabulary


def _bare(path: Path, size: int, head: bytes, dtype: str | None) -> Span:
    kind = np.dtype(dtype or "uint16").newbyteorder("<")
    if size % kind.itemsize:
        raise InputError(
            f"{path} is cut off: it ends at byte {size:,}, in the middle of a {kind.name} token"
        )
    low, high = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2).T
    if dtype is None and len(low) >= 64 and high.max() <= 3 < np.median(low):
        raise InputError(
            f"every second token of {path} is almost zero, as if they were wider than nanoGPT's: "
            'set data.bin_type to "uint32", or to "uint16" if that is right'
        )
    return Span(path, size // kind.itemsize, kind)
