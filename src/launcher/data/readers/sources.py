"""From a path, glob or hub id to rows, and a fingerprint of what they hold."""

import codecs
import hashlib
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from launcher import shipped
from launcher.data.readers.csv_rows import csv_rows
from launcher.data.readers.data_files import find_files, kind_of, named_files
from launcher.data.readers.hub_datasets import is_dataset, open_dataset, parquet_class_names
from launcher.data.readers.json_rows import json_rows
from launcher.data.readers.tables import parquet_rows
from launcher.data.rows import CONTINUES, LARGEST_ROW, OpenedSource, Row, Understands, common_start
from launcher.decoding import DAMAGED, guess_encoding, open_text
from launcher.errors import Refusal, first_line
from launcher.spec.schema import Source
from launcher.units import listed

_SPLIT = re.compile(r"(\w*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_TEXT_PIECE = LARGEST_ROW // 8
_ENCODING_FIX = "Save it as UTF-8, or name its encoding with data.encoding."


def local_files(name: str, source: Source) -> tuple[list[Path], list[str], re.Match[str]]:
    """A source's files, notices on them, and its split with the bounds of any slice."""
    if source.config or source.revision:
        key = "data.config chooses among the subsets" if source.config else "data.revision chooses among the commits"
        raise Refusal(
            f"{key} of a hub data set, and {name} is not one.", "For some of a folder's files, use data.files."
        )

    split = _SPLIT.fullmatch(source.split or "")
    if split is None:
        raise Refusal(f"data.split={source.split} is not understood for files.", "Write it like train, or train[:20%].")
    files, notices = named_files(Path(name), source.files) if source.files else find_files(name, split[1] or "train")
    return files, notices, split


def open_source(source: Source) -> OpenedSource:
    if is_dataset(name := shipped.data_path(source.path or "")):
        return open_dataset(name, source)
    files, notices, split = local_files(name, source)
    digest, encodings = hashlib.sha256(split[0].encode()), dict[Path, str]()
    classes: dict[str, Sequence[str]] = {}
    for file in files:
        with reading(file), file.open("rb") as content:
            own_name = str(file).removeprefix(common_start(name))  # the cache says which file each row is from
            digest.update(os.fsencode(f"{own_name}{kind_of(file)}") + hashlib.file_digest(content, "sha256").digest())
            if kind_of(file) == "parquet":
                classes = _with_classes_of(file, classes)
            else:
                encodings[file] = guess_encoding(file) if source.encoding == "auto" else source.encoding

    def rows(understands: Understands) -> Iterator[Row]:
        def every_row() -> Iterator[Row]:
            return (row for file in files for row in _file_rows(file, encodings.get(file), understands))

        if split[2] is None and split[3] is None:
            return every_row()
        is_one_text = len(files) == 1 and kind_of(files[0]) == "text"
        total = sum(len(_lines(row)) if is_one_text else not row.fields.get(CONTINUES) for row in every_row())
        start, stop, _ = slice(_bound(split[2], total), _bound(split[3], total)).indices(total)
        return _some_lines(every_row(), start, stop) if is_one_text else _some_rows(every_row(), start, stop)

    notices += _encoding_notices(encodings, source.encoding == "auto")
    return OpenedSource(digest.hexdigest(), rows, tuple(notices), classes)


def _with_classes_of(file: Path, so_far: dict[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    own = parquet_class_names(file)
    for column, names in own.items():
        if so_far.get(column, names) != names:
            raise Refusal(
                f"{file} numbers the classes of {column!r} as {listed(names)}, and an earlier file as "
                f"{listed(so_far[column])}.",
                "Give each in its own entry of data.sources.",
            )
    return so_far | own


def _encoding_notices(encodings: dict[Path, str], guessed: bool) -> Iterator[str]:
    files_by_codec = defaultdict(list)
    for file, encoding in encodings.items():
        files_by_codec[codecs.lookup(encoding).name].append(file)
    for codec, files in files_by_codec.items():
        if codec.startswith("utf-8"):
            continue
        told = f"Read {listed(file.name for file in files)} as {codec}"
        if guessed and not codec.startswith("utf"):
            with open_text(files[0], codec, _ENCODING_FIX) as text:
                pieces = iter(lambda: text.readline(1000), "")
                words = (word for piece in pieces if not piece.isascii() for word in re.split(r'[\s,;"]', piece))
                shown = " ".join(islice((word[:20] for word in words if not word.isascii()), 5))
            told += f", which is a guess. If {shown!r} is garbled, set data.encoding"
        yield f"{told}."


def _some_rows(rows: Iterator[Row], start: int, stop: int) -> Iterator[Row]:
    """The pieces of a long document count as one row."""
    number = 0
    for row in rows:
        if number >= stop:
            return
        if number >= start:
            yield row
        number += not row.fields.get(CONTINUES)


def _lines(piece: Row) -> list[str]:
    return io.StringIO(piece.fields["text"]).readlines()


def _some_lines(pieces: Iterator[Row], start: int, stop: int) -> Iterator[Row]:
    """A part of one document, in which each line counts as a row."""
    first = 0
    for piece in pieces:
        lines = _lines(piece)
        if chosen := lines[max(start - first, 0) : max(stop - first, 0)]:
            yield Row({"text": "".join(chosen), CONTINUES: first + len(lines) < stop}, piece.file, piece.line)
        first += len(lines)


def _bound(text: str | None, total: int) -> int | None:
    if text is None:
        return None
    return round(total * int(text[:-1]) / 100) if text.endswith("%") else int(text)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.") from None
    except (OSError, ValueError, *DAMAGED) as error:
        raise Refusal(
            f"cannot read {path}: {first_line(error)}.", "Is it damaged, or of another kind than its name says?"
        ) from None


def _file_rows(path: Path, encoding: str | None, understands: Understands) -> Iterator[Row]:
    kind, name = kind_of(path), str(path)
    with reading(path):
        if kind == "parquet":
            yield from parquet_rows(path)
            return
        with open_text(path, encoding, _ENCODING_FIX) as file:
            if kind == "text":
                yield from text_rows(file, name)
            elif kind in ("csv", "tsv"):
                yield from csv_rows(file, name, understands, tabs=kind == "tsv")
            else:
                yield from json_rows(file, name, understands, lines=kind == "jsonl")


def text_rows(file: IO[str], name: str) -> Iterator[Row]:
    """One document, in pieces that end with a line."""
    line, piece = 1, (file.read(_TEXT_PIECE) + file.readline(_TEXT_PIECE)).removeprefix("\ufeff")
    while piece:
        following = file.read(_TEXT_PIECE) + file.readline(_TEXT_PIECE)
        yield Row({"text": piece, CONTINUES: bool(following)}, name, line)
        line, piece = line + piece.count("\n"), following
