"""Rows of JSON Lines, of a JSON array, or of an array inside one object."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from types import SimpleNamespace
from typing import IO, Any

import ijson

from launcher.data.rows import BROKEN, LARGEST_ROW, Row, Understands
from launcher.errors import Refusal

_READ_WHOLE = 2**24
"""Characters of the largest array that is parsed in one piece."""
_BETWEEN_VALUES = re.compile("[\\s,\ufeff\x1a]*")  # joined files leave byte-order marks and DOS end marks
_SPEAKERS = {"role", "from", "speaker", "author"}


class Number(float):
    """Remembers how it was typed, so that 1.50 is trained as 1.50."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number


class _Fields(dict[str, Any]):
    """An object that is being streamed."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self:
            raise ValueError(f"the field {name!r} appears twice")
        super().__setitem__(name, value)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the field {next(name for name in names if names.count(name) > 1)!r} appears twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_unique)


def json_rows(file: IO[str], name: str, understands: Understands, lines: bool) -> Iterator[Row]:
    """With `lines`, as in a .jsonl file, a list may be one conversation, and no object is a wrapper around the rows."""
    values = _values(file, name)
    first = list(islice(values, 2))
    for line, value in chain(first, values):
        if isinstance(value, dict) and not lines and len(first) == 1:
            value = _unwrapped(value, name, understands)
        holds_rows = isinstance(value, list) and (not lines or _is_table(value, understands))
        if holds_rows or isinstance(value, Iterator):
            yield from (_row(item, name, number, "row") for number, item in enumerate(value, 1))
        else:
            yield _row(value, name, line, "line")


def row_of_line(text: str, name: str, number: int, unit: str) -> Row | None:
    """For a stream, which takes each line by itself. None if it is blank."""
    try:
        if not (bare := text.strip(" \t\r\n,\ufeff\x1a")):
            return None
        return _row(_DECODER.decode(bare), name, number, unit)
    except (ValueError, RecursionError) as error:
        return Row({BROKEN: f"not valid JSON: {getattr(error, 'msg', error)}."}, name, number, unit)
    except Refusal:
        return Row({BROKEN: "a row must be an object with named fields."}, name, number, unit)


def _row(value: Any, name: str, number: int, unit: str) -> Row:
    if isinstance(value, str):
        value = {"text": value}
    elif isinstance(value, list):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise Refusal(f"{name}, {unit} {number}: a row must be an object with named fields, and this is {value!r}.")
    return Row(value, name, number, unit)


def _is_table(value: Any, understands: Understands) -> bool:
    """Whether it is a list of rows, rather than a conversation's messages, say."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and understands(first) and not _SPEAKERS & first.keys()


def _unwrapped(wrapper: dict[str, Any], name: str, understands: Understands) -> Any:
    tables = [field for field, value in wrapper.items() if _is_table(value, understands)]
    if len(tables) > 1:
        raise Refusal(
            f"{name} holds a second list, {tables[1]!r}, beside {tables[0]!r}.",
            "It is unclear what to train on. Save each list as a file of its own.",
        )
    return wrapper[tables[0]] if tables else wrapper


def _line(file: IO[str]) -> str:
    """An object may be longer than any text, for the photos that it holds as data URLs."""
    text = file.readline(LARGEST_ROW + 1)
    return text + file.readline(_READ_WHOLE) if text.startswith("{") and not text.endswith("\n") else text


def _values(file: IO[str], name: str) -> Iterator[tuple[int, Any]]:
    """Each outermost value with its line: a line at a time, up to the first that is not whole by itself."""
    for line, text in enumerate(iter(lambda: _line(file), ""), 1):
        try:
            values = _parse(text, name, line) if len(text) <= LARGEST_ROW or text.endswith("\n") else None
        except json.JSONDecodeError:
            values = None
        if values is None:
            yield from _document(text, file, name, line)
            return
        yield from values


def _document(start: str, file: IO[str], name: str, line: int) -> list[tuple[int, Any]]:
    """The rest of the file. Only an array is streamed."""
    text = start + file.read(_READ_WHOLE)
    if len(text) - len(start) < _READ_WHOLE:
        return _whole(text, name, line)
    if line == 1 and text.lstrip().startswith("["):
        return [(line, _streamed_array(file, name))]
    try:
        _parse(text, name, line)
    except json.JSONDecodeError as error:
        if "\n" in text[error.pos :]:  # it is not just where reading stopped, so the rest need not be read
            raise _broken(error, name, line) from None
    return _whole(text + file.read(), name, line)


def _whole(text: str, name: str, line: int) -> list[tuple[int, Any]]:
    try:
        return _parse(text, name, line)
    except json.JSONDecodeError as error:
        raise _broken(error, name, line) from None


def _parse(text: str, name: str, line: int) -> list[tuple[int, Any]]:
    values, start, end = [], 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            before = text[: error.pos + 1].rstrip().removesuffix("]").rstrip()
            if not (before.endswith(",") and text[len(before) :].lstrip().startswith("]")):
                raise
            text, end = f"{before[:-1]} {text[len(before) :]}", start  # a comma was left behind a list's last row
            continue
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{name}, line {line}: not valid JSON: {error}.", "Mend or remove that row.") from None
        values.append((line, value))
    return values


def _broken(error: json.JSONDecodeError, name: str, first_line: int) -> Refusal:
    problem = error.msg.removesuffix(" at").removesuffix(" starting")
    if not error.doc[error.pos :].strip():
        problem = f"the file ends before the {'list' if error.doc.lstrip()[0] == '[' else 'row'} is closed"
    line = first_line + error.doc.rstrip().count("\n", 0, error.pos)
    if line > first_line and error.doc.lstrip().startswith("{"):
        problem += f", in what starts on line {first_line}"
    return Refusal(f"{name}, line {line}: not valid JSON: {problem}.", "Mend or remove that row.")


def _streamed_array(file: IO[str], name: str) -> Iterator[Any]:
    file.seek(0)
    utf8, count = SimpleNamespace(read=lambda size: file.read(size).encode()), 0
    try:
        # The C backends turn half of a UTF-16 character into "?".
        for item in ijson.get_backend("python").items(utf8, "item", map_type=_Fields):
            count += 1
            yield _with_numbers(item)
    except (ijson.JSONError, ValueError):
        # It is broken, or only lax, as with the NaN that Python writes. The parser of whole texts tells which.
        file.seek(0)
        lists = (value if isinstance(value, list) else [value] for _, value in _whole(file.read(), name, 1))
        yield from islice(chain.from_iterable(lists), count, None)


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_numbers(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_numbers(each) for each in value]
    return Number(f"{value:f}") if isinstance(value, Decimal) else value
