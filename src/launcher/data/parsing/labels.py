"""Finding a row's label, and reading it as text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from launcher.data.parsing.fields import is_empty, lookup, pick, quoted
from launcher.data.rows import Dropped, Row
from launcher.errors import Refusal
from launcher.spec.schema import Source

_PLACEHOLDERS = ("n/a", "#n/a", "<na>", "nan", "null")
"""What spreadsheets and pandas write in place of a value. `None` and `NA` are too often real classes."""


def is_placeholder(label: str) -> bool:
    return label.lower() in _PLACEHOLDERS


def placeholders_among(classes: Iterable[str]) -> list[str]:
    """Those that are classes after all, since the recipe lists them."""
    return sorted({name.lower() for name in classes if is_placeholder(name)})


def columns(row: Row, source: Source, usual: Sequence[str]) -> list[str]:
    """The one that holds the label, or none."""
    return pick(row.fields, source.label_field, usual)[:1]


def value_of(row: Row, source: Source, usual: Sequence[str], wanted: str) -> tuple[str, Any]:
    """The column and what it holds. `wanted` says what a label is, for the refusal of a row that has none."""
    found = columns(row, source, usual)
    if not found:
        raise Refusal(
            f"{row.where}: this objective needs a label, {wanted}, and the row has {quoted(row.fields)}.",
            "Name its field with data.label_field.",
        )
    return found[0], lookup(row.fields, found[0])


def spelled(value: Any, row: Row, column: str) -> str:
    if is_empty(value):
        raise Dropped("no label")
    if isinstance(value, list | dict):
        raise Refusal(f"{row.where}: {column!r} holds several values where one label belongs.")
    label = str(value).lower() if isinstance(value, bool) else str(value).strip()
    whole = re.fullmatch(r"(-?\d+)\.0+", label)  # as pandas saves a column of numbers with gaps
    return whole[1] if whole else label


def read(row: Row, source: Source, usual: Sequence[str], wanted: str) -> tuple[str, str]:
    """The column and the label."""
    column, value = value_of(row, source, usual, wanted)
    return column, spelled(value, row, column)
