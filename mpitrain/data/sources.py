"""Finds the files of a corpus, and tells from a name how each is stored."""

import bz2
import gzip
import lzma
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from mpitrain.errors import InputError, needs_extra

Format = Literal["text", "jsonl", "parquet"]

_FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
}


def _open_zstd(raw: IO[bytes]) -> IO[bytes]:
    with needs_extra("data"):
        import pyarrow
    return pyarrow.CompressedInputStream(raw, "zstd")


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".dz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": _open_zstd,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _DECOMPRESSORS


def decompressed(path: Path, raw: IO[bytes]) -> IO[bytes]:
    return _DECOMPRESSORS[path.suffix.lower()](raw) if is_compressed(path) else raw


def format_of(path: Path) -> Format:
    return _FORMATS.get(_inner_suffix(path), "text")


def _inner_suffix(path: Path) -> str:
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


class Listing(NamedTuple):
    files: list[Path]
    passed_over: list[Path]


def list_sources(
    paths: Iterable[Path], pattern: str | None = None, outputs: Sequence[Path] = ()
) -> Listing:
    """The files named, and those in the folders named, once each. `outputs` are never entered."""
    files: list[Path] = []
    passed_over: list[Path] = []
    for path in paths:
        if os.path.isdir(path):
            inside = sorted(_walk(path, {os.path.realpath(output) for output in outputs}))
            chosen = _choose(inside, pattern)
            if not chosen:
                wanted = (
                    f"file that matches {pattern}" if pattern else "text, JSONL or Parquet file"
                )
                others = f", only others such as {inside[0].name}" if inside else ""
                raise InputError(f"the folder {path} holds no {wanted}{others}")
            files += chosen
            passed_over += sorted(set(inside) - set(chosen))
        elif os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"cannot read the corpus {path}: it is not a file or a folder")
        else:
            files.append(path)
    return Listing(list({os.path.abspath(file): file for file in files}.values()), passed_over)


def size_and_age(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from error
    return status.st_size, status.st_mtime_ns


def unreadable(path: object, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(f"cannot read the corpus {path}: {cause}")


def _walk(folder: Path, avoided: set[str]) -> Iterator[Path]:
    """Follows links, but into no folder twice."""
    if (real := os.path.realpath(folder)) in avoided:
        return
    avoided.add(real)
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise unreadable(folder, error) from error
    for entry in entries:
        if not entry.name.startswith("."):
            yield from _walk(entry, avoided) if entry.is_dir() else [entry]


def _choose(files: list[Path], pattern: str | None) -> list[Path]:
    if pattern:
        return [file for file in files if fnmatch(file.name.lower(), pattern.lower())]
    # A downloaded data set comes with a card and settings, which are not part of it.
    known = [file for file in files if _inner_suffix(file) in _FORMATS]
    known = [file for file in known if file.suffix.lower() != ".json"]
    if any(format_of(file) != "text" for file in known):
        return [file for file in known if file.stem.upper() not in ("README", "LICENSE")]
    return known
