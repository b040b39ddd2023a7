"""Streams the documents of a text, JSONL or Parquet file, in pieces of bounded length."""

import codecs
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from mpitrain.data.sources import decompressed, format_of, size_and_age, unreadable
from mpitrain.data.tokenizer import Piece
from mpitrain.errors import InputError, needs_extra, suggestion

PIECE_LENGTH = 16_384
# Tokenizers never join two words across a lone space, so a cut there changes no token. Scripts
# without spaces are cut where a line ends.
_CUTS = [re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL)]
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_PARQUET_ROWS = 256
_REPAIRS = "give `mpitrain prepare` its --encoding, or --replace-invalid"

codecs.register_error("mpitrain.mark", lambda error: ("\udcff", error.end))


class Reading(NamedTuple):
    """How to read the files."""

    field: str = "text"
    encoding: str = "utf-8"
    replace_invalid: bool = False


class Reader:
    """Iterating gives the pieces of one file. `position` tells how many of its bytes are done."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading
        self.position = 0

    def __iter__(self) -> Iterator[Piece]:
        readers = {"text": self._text, "jsonl": self._jsonl, "parquet": self._parquet}
        try:
            with self.path.open("rb") as raw:
                yield from readers[format_of(self.path)](raw)
        except UnicodeError as error:
            raise self._not_text(error) from error
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise unreadable(self.path, error) from error

    def _text(self, raw: IO[bytes]) -> Iterator[Piece]:
        with self._decoded(raw) as file:
            first = file.read(PIECE_LENGTH)
            # Without its mark, UTF-16 would pass for UTF-8 with a NUL after every letter.
            if "\0" in first and not self.reading.replace_invalid:
                line = first.count("\n", 0, first.index("\0")) + 1
                raise InputError(
                    f"{self.path}, line {line}, has a NUL byte, so it is not "
                    f"{self.reading.encoding.upper()} text: {_REPAIRS}"
                )
            rest = iter(lambda: file.read(PIECE_LENGTH), "")
            for piece in _cut(itertools.chain([first], rest)):
                self.position = raw.tell()
                yield piece

    def _jsonl(self, raw: IO[bytes]) -> Iterator[Piece]:
        with self._decoded(raw) as file:
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    text = self._text_of_line(line, f"line {number}")
                    self.position = raw.tell()
                    yield from _cut([text])

    def _text_of_line(self, line: str, place: str) -> str:
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"is not one JSON object ({error.msg}: column {error.pos + 1})"
            raise self._fault(place, problem) from error
        except (ValueError, RecursionError) as error:
            raise self._fault(place, "is nested too deep, or has too long a number") from error
        if not isinstance(record, dict):
            raise self._fault(place, "is not one JSON object, as each line of JSONL must be")
        text = self._checked(record[self._field_among(record, place)], place)
        if not text.isascii() and _HALF_CHARACTER.search(text):
            if not self.reading.replace_invalid:
                problem = "escapes half a character: give `mpitrain prepare` --replace-invalid"
                raise self._fault(place, problem)
            return _HALF_CHARACTER.sub("\ufffd", text)
        return text

    def _parquet(self, raw: IO[bytes]) -> Iterator[Piece]:
        with needs_extra("data"):
            import pyarrow
            from pyarrow.parquet import ParquetFile

        size, row = size_and_age(self.path)[0], 0
        try:
            # With a buffer it reads a page at a time; without, a whole row group.
            file = ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            column = self._field_among(file.schema_arrow.names, "in its columns")
            rows = file.metadata.num_rows
            for batch in file.iter_batches(_PARQUET_ROWS, columns=[column], use_threads=False):
                for cell in batch.column(0):
                    row += 1
                    self.position = size * row // rows
                    yield from _cut([self._text_of_cell(cell, f"row {row}")])
        except pyarrow.ArrowException as error:
            raise unreadable(self.path, error) from error

    def _text_of_cell(self, cell: Any, place: str) -> str:
        try:
            value = cell.as_py()
            return value.decode() if isinstance(value, bytes) else self._checked(value, place)
        except UnicodeDecodeError as error:
            if self.reading.replace_invalid:
                return error.object.decode(errors="replace")
            problem = "is not UTF-8: give `mpitrain prepare` --replace-invalid"
            raise self._fault(place, problem) from error

    def _field_among(self, names: Any, place: str) -> str:
        field = self.reading.field
        if field in names:
            return field
        alike = [name for name in names if name.strip().lower() == field.lower()]
        if len(alike) == 1:
            return alike[0]
        advice = f"give `mpitrain prepare` a --field: {suggestion(field, names)}"
        raise self._fault(place, f"has no {field!r}; {advice}" if names else "is an empty object")

    def _checked(self, value: object, place: str) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        raise self._fault(place, f"has {value!r:.40} as its {self.reading.field!r}, not a string")

    def _decoded(self, raw: IO[bytes], errors: str = "strict") -> IO[str]:
        encoding = codecs.lookup(self.reading.encoding).name
        return io.TextIOWrapper(
            decompressed(self.path, raw),
            "utf-8-sig" if encoding == "utf-8" else encoding,
            "replace" if self.reading.replace_invalid else errors,
        )

    def _not_text(self, error: UnicodeError) -> InputError:
        """Reads the file again to find the line, which good files then need not count."""
        line = 1
        if isinstance(error, UnicodeDecodeError):
            with self.path.open("rb") as raw, self._decoded(raw, "mpitrain.mark") as file:
                while chunk := file.read(PIECE_LENGTH):
                    before, mark, _ = chunk.partition("\udcff")
                    line += before.count("\n")
                    if mark:
                        break
        return self._fault(f"line {line}", f"is not {self.reading.encoding.upper()}: {_REPAIRS}")

    def _fault(self, place: str, problem: str) -> InputError:
        return InputError(f"{self.path}, {place}, {problem}")


def _cut(chunks: Iterable[str]) -> Iterator[Piece]:
    """One document's text, in pieces. An empty one has none."""
    text, opens = "", True
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > PIECE_LENGTH:
            matches = (cut.match(text, start, start + PIECE_LENGTH) for cut in _CUTS)
            stop = next((match.end() for match in matches if match), start + PIECE_LENGTH)
            yield Piece(text[start:stop], opens)
            start, opens = stop, False
        text = text[start:]
    if text:
        yield Piece(text, opens)
