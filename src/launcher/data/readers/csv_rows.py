"""Rows of a table as spreadsheets save it. Cells stay text."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from launcher.data.rows import BROKEN, LARGEST_ROW, Row, Understands, too_large
from launcher.errors import Refusal

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 30


@dataclass(frozen=True)
class _Header:
    names: list[str]
    line: int
    delimiter: str
    padded: bool


def _lines(file: IO[str], name: str) -> Iterator[str]:
    number = 0
    while line := file.readline(LARGEST_ROW + 1):
        number += 1
        if len(line) > LARGEST_ROW:
            raise too_large(f"{name}, line {number}")
        yield line


def _find_header(lines: list[str], understands: Understands, delimiters: str) -> _Header | None:
    """The first line that names a known format; failing that the first with several cells, for the refusal to show."""
    candidates = []
    for number, line in enumerate(lines, 1):
        if line.strip(" \t\n" + delimiters):
            split = {
                each: next(csv.reader([line.rstrip("\n")], delimiter=each, skipinitialspace=True))
                for each in delimiters
            }
            delimiter = max(split, key=lambda each: (understands(split[each]), len(split[each])))
            padded = f"{delimiter} " in line and not line.lstrip(" ").startswith('" ')
            header = _Header([name.strip() for name in split[delimiter]], number, delimiter, padded)
            if understands(header.names):
                return header
            candidates.append(header)
    return max(candidates, key=lambda header: sum(map(bool, header.names)) > 1, default=None)


def csv_rows(file: IO[str], name: str, understands: Understands, tabs: bool, goes_on: bool = False) -> Iterator[Row]:
    """With `goes_on`, a row of the wrong width is marked as broken rather than refused."""
    csv.field_size_limit(LARGEST_ROW)
    head = list(islice(_lines(file, name), _LINES_ABOVE_HEADER))
    header = _find_header(head, understands, "\t" + _DELIMITERS if tabs else _DELIMITERS)
    if header is None:
        return
    named = [column for column in header.names if column]
    if len(set(named)) < len(named):
        twice = next(column for column in named if named.count(column) > 1)
        raise Refusal(f"{name}, line {header.line}: two columns are named {twice!r}.", "Rename or remove one.")
    width = max((index + 1 for index, column in enumerate(header.names) if column), default=0)

    file.seek(0)
    body = islice(_lines(file, name), header.line, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise too_large(f"{name}, line {line}") from None
            raise Refusal(
                f"{name}, line {line}: a quote in this row is never closed, or has text right behind it.",
                'Put the whole cell in quotes, and write a quote inside it as "".',
            ) from None
        if cells is None:
            return
        stripped = [cell.strip("\ufeff\x1a \t\n") for cell in cells]
        if not any(stripped) or stripped == header.names:
            continue
        if understands(header.names) and (len(cells) < width or any(stripped[width:])):
            problem = f"this row has {len(cells)} cells, and the header on line {header.line} has {width}."
            if goes_on:
                yield Row({BROKEN: problem}, name, line)
                continue
            raise Refusal(
                f"{name}, line {line}: {problem}",
                f"Quote cells that hold {header.delimiter!r} or a line break, and remove notes below the table.",
            )
        # Space around a cell is a spreadsheet's padding; a multi-line cell's indentation is content.
        values = [cell if "\n" in bare else bare for cell, bare in zip(cells, stripped, strict=True)]
        yield Row({column: value for column, value in zip(header.names, values, strict=False) if column}, name, line)
