"""Rows of JSON Lines, of a JSON array, or of an array inside one object, read in bounded memory."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from launcher.data.rows import LARGEST_ROW, Row, Understands, too_large
from launcher.errors import Refusal

_SPACE = re.compile("[\\s\ufeff\x1a]*")
_BLOCK = 2**16
_SPEAKERS = {"role", "from", "speaker", "author"}


class Number(float):
    """Remembers how it was typed, so that 1.50 is trained as 1.50."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the field {next(name for name in names if names.count(name) > 1)!r} appears twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_unique)


class _Stream:
    def __init__(self, file: IO[str], name: str) -> None:
        self.file, self.name = file, name
        self.text, self.at, self.line = "", 0, 1

    def _read_more(self) -> bool:
        more = self.file.read(max(_BLOCK, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            space = _SPACE.match(self.text, self.at)
            self._advance(space.end() if space else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take(self, symbol: str) -> bool:
        found = self.peek() == symbol
        self.at += found
        return found

    def broken(self, problem: str, line: int | None = None) -> Refusal:
        return Refusal(f"{self.name}, line {line or self.line}: not valid JSON: {problem}.", "Mend or remove that row.")

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                # A fault with a line end behind it is real; any other may be the end of what was read so far.
                if self.text.find("\n", error.pos) < 0:
                    if len(self.text) - self.at > LARGEST_ROW:
                        raise too_large(f"{self.name}, line {self.line}") from None
                    if self._read_more():
                        continue
                start = f", in the row that starts on line {self.line}" if line != self.line else ""
                raise self.broken(error.msg.removesuffix(" at").removesuffix(" starting") + start, line) from None
            except (ValueError, RecursionError) as error:
                raise self.broken(str(error)) from None
            if end - self.at > LARGEST_ROW:
                raise too_large(f"{self.name}, line {self.line}")
            if end < len(self.text) or not self._read_more():
                self._advance(end if end < len(self.text) else len(self.text))
                return value

    def row(self) -> Row:
        self.peek()
        line, value = self.line, self.value()
        if isinstance(value, str):
            value = {"text": value}
        elif isinstance(value, list):
            value = {"messages": value}
        if not isinstance(value, dict):
            raise Refusal(
                f"{self.name}, line {line}: a row must be an object with named fields, and this is {value!r}."
            )
        return Row(value, self.name, line)

    def array(self) -> Iterator[Row]:
        while not self.take("]"):
            if not self.peek():
                raise self.broken("the file ends before the list is closed")
            yield self.row()
            if not self.take(",") and self.peek() not in ("]", ""):
                raise self.broken("a comma is missing before this row")

    def starts_rows(self, understands: Understands) -> bool:
        """Whether the list that was just opened holds rows, rather than a conversation's messages, say."""
        if self.peek() != "{":
            return False
        while len(self.text) - self.at <= LARGEST_ROW and self._read_more():
            pass
        text, at, line = self.text, self.at, self.line
        first = self.value()
        self.text, self.at, self.line = text, at, line
        return understands(first) and not _SPEAKERS & first.keys()

    def next_list_of_rows(self, understands: Understands) -> str | None:
        """Inside an object: move to the first row of its next list of rows, and give that list's name."""
        while self.peek() == '"':
            name = self.value()
            self.take(":")
            if not self.take("["):
                self.value()
            elif self.starts_rows(understands):
                return str(name)
            else:
                while self.peek() and not self.take("]"):
                    self.value()
                    self.take(",")
            self.take(",")
        return None


def json_rows(file: IO[str], name: str, understands: Understands, lines: bool) -> Iterator[Row]:
    """With `lines`, as in a .jsonl file, no object is taken for a wrapper around the rows."""
    stream = _Stream(file, name)
    if not lines and stream.take("{"):
        if stream.next_list_of_rows(understands):
            yield from stream.array()
            _check_no_more_rows(stream, understands)
            return
        file.seek(0)
        stream = _Stream(file, name)
    while stream.peek():
        line = stream.line
        if not stream.take("["):
            yield stream.row()
        elif not lines or stream.starts_rows(understands):
            yield from stream.array()
        else:
            yield Row({"messages": [row.fields for row in stream.array()]}, name, line)
        stream.take(",")


def _check_no_more_rows(stream: _Stream, understands: Understands) -> None:
    stream.take(",")
    if second := stream.next_list_of_rows(understands):
        raise Refusal(
            f"{stream.name}, line {stream.line}: the file holds a second list, {second!r}, beside the first.",
            "It is unclear what to train on. Save each list as a file of its own.",
        )
    if not stream.take("}") or stream.peek():
        raise stream.broken("the object around the rows does not end the file")
