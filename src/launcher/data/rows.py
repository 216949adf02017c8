"""A row of someone's data, and where it came from."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from launcher import shipped
from launcher.errors import Refusal

Understands = Callable[[Iterable[str]], bool]
"""Whether field names make a known format."""

LARGEST_ROW = 2**21  # characters; a tokenizer needs some hundred bytes for each
BROKEN = "\0broken"  # the only field of a row that a stream could not parse. It says why
CONTINUES = "\0continues"  # set on every piece of a long text file but its last


class Origin(NamedTuple):
    """The row that an example came from."""

    source: str
    """As the recipe names it."""
    file: str
    row: int
    unit: str
    """What `row` counts: lines, rows of a table, or in a stream the bytes before it."""

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.row}"


def common_start(source: str) -> str:
    """What the names of all of a source's files begin with. The rest is the same in a copy of it."""
    return re.split(r"[*?\[]", shipped.data_path(source))[0]


@dataclass(frozen=True, slots=True)
class Row:
    """One record of a file, with its place there for any message about it."""

    fields: dict[str, Any]
    file: str
    line: int
    unit: str = "line"
    typed: bool = False
    """Whether it is from an Arrow table, which gives each object the fields of all the others, as null."""
    in_table: tuple[str, int] | None = None
    """The file and the index by which it can be read again alone, if it can."""

    @property
    def where(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def origin(self, source: str) -> Origin:
        return Origin(source, self.file, self.line, self.unit)


@dataclass(frozen=True)
class OpenedSource:
    """A source, ready to be read."""

    fingerprint: str
    rows: Callable[[Understands], Iterator[Row]]
    notices: tuple[str, ...] = ()
    """Which files were left out, and which were not UTF-8."""
    classes: dict[str, Sequence[str]] = field(default_factory=dict)
    """The names of numbered classes, by field."""


class Dropped(Exception):
    """A row that cannot be trained as it stands. It is counted under this reason."""


def too_large(where: str) -> Refusal:
    return Refusal(
        f"{where}: this row is over {LARGEST_ROW:,} characters, the most that one row may have.",
        "Look for a quote or bracket that is never closed. A long document can go in a .txt file, of any size.",
    )
