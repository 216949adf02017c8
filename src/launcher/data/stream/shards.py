"""Reading one file of a stream from a given place, on this machine or on the hub."""

import io
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, NamedTuple

from launcher.data.readers.csv_rows import csv_rows
from launcher.data.readers.data_files import kind_of
from launcher.data.readers.json_rows import json_rows, row_of_line
from launcher.data.readers.sources import text_rows
from launcher.data.readers.tables import group_starts, open_parquet, parquet_records
from launcher.data.rows import BROKEN, CONTINUES, LARGEST_ROW, Row, Understands
from launcher.decoding import COMPRESSED, encoding_of
from launcher.errors import Refusal

_LOOKED_AT = 2**16  # bytes, to tell the encoding
_LONGEST_LINE = 4 * LARGEST_ROW  # bytes


class Place(NamedTuple):
    """Where reading goes on."""

    position: int
    """A byte in a file of lines, and otherwise the number of rows before it."""
    lines: int | None = None
    """Those before that byte, if the file was read from its start."""


Rows = Generator[tuple[Row, Place], None, None]
"""Each row with the place behind it."""


class Shard:
    """One file. A local one that can be entered in the middle has several pieces, and any other is one piece."""

    def __init__(self, location: str, size: int, encoding: str, piece_bytes: int, lines_are_rows: bool) -> None:
        """`lines_are_rows` is for text files, as `datasets` reads them."""
        self.location, self.size, self.piece_bytes = location, size, piece_bytes
        self.named_encoding, self.lines_are_rows = encoding, lines_are_rows
        self.kind = "arrow" if location.endswith(".arrow") else kind_of(Path(location))
        self.is_remote, self.unpacked = "://" in location, COMPRESSED.get(Path(location).suffix.lower())
        if self.kind is None:
            raise Refusal(f"{location} is not a kind of file that can be streamed.", "Use data.stream=false.")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            if self.is_remote:
                from huggingface_hub import HfFileSystem

                file = stack.enter_context(HfFileSystem().open(self.location, "rb"))
            else:
                file = stack.enter_context(Path(self.location).open("rb"))
            file = stack.enter_context(self.unpacked(file)) if self.unpacked else file
            yield io.BufferedReader(file) if self.is_remote and self.kind != "parquet" else file

    @cached_property
    def _start(self) -> tuple[str, bool]:
        """The encoding, and whether each line can be read by itself."""
        with self._open() as file:
            head = file.read(_LOOKED_AT)
            head += file.readline(_LONGEST_LINE)
        encoding = encoding_of(io.BytesIO(head)) if self.named_encoding == "auto" else self.named_encoding
        if "a\n".encode(encoding).removeprefix(b"\xef\xbb\xbf") != b"a\n" or (b"\r" in head and b"\n" not in head):
            return encoding, False
        if self.kind not in ("json", "jsonl"):
            return encoding, self.kind == "text"
        lines = [line.strip("\ufeff\r") for line in head.decode(encoding, "replace").split("\n") if line.strip()]
        is_spread_out = bool(lines) and lines[0].strip() in ("{", "[")
        is_one_value = self.kind == "json" and (len(lines) < 2 or lines[0].startswith("["))
        return encoding, not is_spread_out and not is_one_value

    @cached_property
    def _groups(self) -> list[tuple[int, int]]:
        with self._open() as file:
            return list(pairwise(group_starts(open_parquet(file))))

    @cached_property
    def pieces(self) -> int:
        if self.is_remote or self.unpacked or self.kind == "arrow":
            return 1
        if self.kind == "parquet":
            return max(1, len(self._groups))
        return -(-self.size // self.piece_bytes) if self.size > self.piece_bytes and self._start[1] else 1

    def _bounds(self, piece: int) -> tuple[int, int | None]:
        if self.pieces == 1:
            return 0, None
        if self.kind == "parquet":
            return self._groups[piece]
        return piece * self.piece_bytes, (piece + 1) * self.piece_bytes

    def rows(self, piece: int, place: Place | None, understands: Understands) -> Rows:
        """From that place, or from the piece's start."""
        start, stop = self._bounds(piece)
        place = place or Place(start, None if start else 0)
        with self._open() as file:
            if self.kind in ("parquet", "arrow") or not self._start[1]:
                rows = islice(self._from_row(file, place.position, understands), stop and stop - place.position)
                yield from ((row, Place(number)) for number, row in enumerate(rows, place.position + 1))
            elif self.kind == "text" and not self.lines_are_rows:
                yield from self._parts_of_text(file, place, stop)
            else:
                yield from self._lines(file, place, stop)

    def _from_row(self, file: IO[bytes], first: int, understands: Understands) -> Iterator[Row]:
        """Parquet goes straight to the row's group. The other kinds parse the rows before it."""
        name = self.location
        if self.kind == "parquet":
            starts = group_starts(table := open_parquet(file))
            group = bisect_right(starts, first) - 1
            records = islice(parquet_records(table, group), first - starts[group], None)
        elif self.kind == "arrow":
            from pyarrow.ipc import open_stream

            records = islice((each for batch in open_stream(file) for each in batch.to_pylist()), first, None)
        else:
            return islice(self._text_rows(io.TextIOWrapper(file, self._start[0]), understands), first, None)
        return (Row(record, name, number, "row", typed=True) for number, record in enumerate(records, first + 1))

    def _text_rows(self, text: IO[str], understands: Understands) -> Iterator[Row]:
        if self.kind == "text":
            return text_rows(text, self.location)
        if self.kind in ("csv", "tsv"):
            return csv_rows(text, self.location, understands, tabs=self.kind == "tsv", goes_on=True)
        return json_rows(text, self.location, understands, lines=self.kind == "jsonl")

    def _raw_lines(self, file: IO[bytes], place: Place, stop: int | None) -> Iterator[tuple[bytes, Place, Place]]:
        """Those that begin from `place` on and before `stop`, each with the places before and behind it."""
        position, lines = place
        if position:
            file.seek(position - 1)
            position += _rest_of_line(file) - 1  # a line that began earlier is the last piece's
        while (stop is None or position < stop) and (line := file.readline(_LONGEST_LINE)):
            before = Place(position, lines)
            position += len(line) + (0 if line.endswith(b"\n") else _rest_of_line(file))
            lines = None if lines is None else lines + 1
            yield line, before, Place(position, lines)

    def _where(self, place: Place) -> tuple[str, int, str]:
        if place.lines is None:
            return self.location, place.position, "byte"
        return self.location, place.lines + 1, "line"

    def _decoded(self, line: bytes, place: Place) -> str | Row:
        """Its text, or else a broken row."""
        encoding = self._start[0]
        if len(line) >= _LONGEST_LINE:
            return Row({BROKEN: f"this line is over {_LONGEST_LINE:,} bytes."}, *self._where(place))
        try:
            return line.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n")
        except UnicodeDecodeError:
            return Row({BROKEN: f"this is not {encoding.upper()} text. See data.encoding."}, *self._where(place))

    def _lines(self, file: IO[bytes], place: Place, stop: int | None) -> Iterator[tuple[Row, Place]]:
        for line, before, behind in self._raw_lines(file, place, stop):
            if isinstance(text := self._decoded(line, before), Row):
                yield text, behind
            elif self.kind == "text":
                yield Row({"text": text.rstrip("\n")}, *self._where(before)), behind
            elif row := row_of_line(text, *self._where(before)):
                yield row, behind

    def _parts_of_text(self, file: IO[bytes], place: Place, stop: int | None) -> Iterator[tuple[Row, Place]]:
        """One document, in parts that end with a line."""
        lines: list[str] = []
        first = last = place

        def part(continues: bool) -> tuple[Row, Place]:
            text, lines[:] = "".join(lines), []
            return Row({"text": text, CONTINUES: continues}, *self._where(first)), last

        for line, before, behind in self._raw_lines(file, place, stop):
            text = self._decoded(line, before)
            if lines and (
                isinstance(text, Row) or before.position - first.position >= min(self.piece_bytes, LARGEST_ROW // 2)
            ):
                yield part(continues=True)
            if isinstance(text, Row):
                yield text, behind
                continue
            first, last = first if lines else before, behind
            lines.append(text)
        if lines:
            yield part(continues=stop is not None and last.position < self.size)


def _rest_of_line(file: IO[bytes]) -> int:
    """Reads past it, and returns its bytes."""
    count = 0
    while part := file.readline(_LONGEST_LINE):
        count += len(part)
        if part.endswith(b"\n"):
            break
    return count
