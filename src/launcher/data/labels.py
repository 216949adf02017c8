"""Rows with a label: true or false for a response, or the class of a text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from launcher.data.fields import is_empty, lookup, outermost, pick, quoted
from launcher.data.rows import Dropped, Row
from launcher.errors import Refusal
from launcher.spec.schema import Source

VERDICTS = ("false", "true")
_FIELDS = {"verdict": ("label", "kto_tag"), "class": ("label", "class", "category")}
_SPELLINGS = {"false": "false", "0": "false", "no": "false", "true": "true", "1": "true", "yes": "true"}
_PLACEHOLDERS = ("n/a", "#n/a", "<na>", "nan", "null")
"""What spreadsheets and pandas write in place of a value. `None` and `NA` are too often real classes."""


def placeholder_classes(named: Iterable[str]) -> tuple[str, ...]:
    """Those that are classes after all, since the recipe lists them."""
    return tuple(sorted({name.lower() for name in named} & set(_PLACEHOLDERS)))


@dataclass(frozen=True)
class Labels:
    source: Source
    kind: str
    named: dict[str, Sequence[str]]
    """The names of a data set's numbered classes, by field."""
    placeholder_classes: tuple[str, ...] = ()

    def field(self, names: Iterable[str]) -> str | None:
        return next(iter(pick(names, self.source.label_field, _FIELDS[self.kind])), None)

    def without(self, row: Row) -> Row:
        field = self.field(row.fields)
        top = field and outermost(row.fields, field)
        return replace(row, fields={name: each for name, each in row.fields.items() if name != top})

    def split(self, row: Row) -> tuple[Row, str]:
        if (field := self.field(row.fields)) is None:
            wanted = "true or false" if self.kind == "verdict" else "its class"
            raise Refusal(
                f"{row.where}: this objective needs a label, {wanted}, and the row has {quoted(row.fields)}.",
                "Name its field with data.label_field.",
            )
        if is_empty(value := lookup(row.fields, field)):
            raise Dropped("no label")
        if isinstance(value, list | dict):
            raise Refusal(f"{row.where}: {field!r} holds several values, and a row has one label.")
        label = str(value).lower() if isinstance(value, bool) else str(value).strip()
        if whole := re.fullmatch(r"(-?\d+)\.0+", label):  # as pandas saves a column of numbers with gaps
            label = whole[1]
        if label.lower() in _PLACEHOLDERS and label.lower() not in self.placeholder_classes:
            raise Dropped(f"no label but {label!r}" if self.kind == "class" else "no label")
        if self.kind == "verdict":
            if label.lower() not in _SPELLINGS:
                raise Refusal(f"{row.where}: {field!r} must be true or false, and is {label[:40]!r}.")
            label = _SPELLINGS[label.lower()]
        elif field in self.named:
            if not (label.isdigit() and int(label) < len(self.named[field])):
                raise Dropped("no label")
            label = self.named[field][int(label)]
        return self.without(row), label
