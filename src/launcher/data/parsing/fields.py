"""Finding a field by its name as people spell it, and reading its value as text."""

import ast
import json
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from launcher.data.readers.json_rows import Number
from launcher.data.rows import CONTINUES, LARGEST_ROW, Row, too_large
from launcher.errors import Refusal

MISSING = object()
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s+(?=\{)""")


@lru_cache(maxsize=1024)
def normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff").strip().lower())


def pick(names: Iterable[str], given: str | None, usual: Sequence[str]) -> list[str]:
    """The fields that could be meant, best first, whatever their case and spacing."""
    names = list(names)
    if given in names:
        return [str(given)]
    wanted = [normal(given)] if given else [form for name in usual for form in (name, name + "s")]
    found = [name for form in wanted for name in names if normal(name) == form]
    if given and not found and "." in given and pick(names, given.partition(".")[0], ()):
        return [given]
    return found


def outermost(names: Collection[str], field: str) -> str:
    """The one of `names` that a possibly dotted field is in."""
    if field in names:
        return field
    return next((name for name in names if normal(name) in (normal(field), normal(field.partition(".")[0]))), field)


def only(row: Row, names: Sequence[str]) -> Row:
    wanted = {CONTINUES, *(outermost(row.fields, name) for name in names)}
    fields = {name: value for name, value in row.fields.items() if name in wanted}
    if not fields:
        raise Refusal(f"{row.where}: only_fields has {quoted(names)}, and this row has {quoted(row.fields)}.")
    return replace(row, fields=fields)


def without(row: Row, names: Sequence[str]) -> Row:
    if not names:
        return row
    unwanted = {outermost(row.fields, name) for name in names}
    return replace(row, fields={name: value for name, value in row.fields.items() if name not in unwanted})


def lookup(fields: dict[str, Any], field: str) -> Any:
    """`MISSING` if there is none. Dots reach into objects, and into lists by number."""
    if field in fields:
        return fields[field]
    if same := [name for name in fields if normal(name) == normal(field)]:
        return fields[same[0]]
    outer, dot, inner = field.partition(".")
    return _inside(lookup(fields, outer), inner) if dot and outer else MISSING


def _inside(value: Any, field: str) -> Any:
    value = structure(value)
    if isinstance(value, list):
        if field.partition(".")[0].isdigit():
            return lookup({str(index): item for index, item in enumerate(value)}, field)
        items = [_inside(item, field) for item in value]
        return MISSING if MISSING in items else items
    return lookup(value, field) if isinstance(value, dict) else None if value is None else MISSING


def structure(value: Any) -> Any:
    """The list or object that a cell spells out, as JSON or as pandas saves it. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _from_pandas):
            try:
                return json.loads(json.dumps(parse(value.strip())))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _from_pandas(cell: str) -> Any:
    # It prints a NumPy array with no commas between the items.
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or ", ", cell))


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and normal(value[:10]) == "false")


def is_empty(value: Any) -> bool:
    return value is MISSING or value in (None, [], {}) or (isinstance(value, str) and value.strip() in ("", "[]"))


def quoted(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "no fields"


def text(value: Any, row: Row, field: str) -> str:
    if isinstance(value, str):
        if len(value) > LARGEST_ROW:
            raise too_large(row.where)
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise Refusal(f"{row.where}: {field!r} holds half of a UTF-16 character.", "Mend or remove that row.")
        return value
    if isinstance(value, Number):
        return value.text
    if value is None or value is MISSING or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, list):
        if all(item == value[0] for item in value):
            return text(value[0], row, field) if value else ""
        raise Refusal(
            f"{row.where}: {field!r} must be text, and is a list of {len(value)} values.",
            f"Name one, such as {field}.0 for the first, or save it as a string.",
        )
    fix = "Save it as a string."
    if isinstance(value, dict) and value:
        fix = f"Name a field inside it, such as {field}.{next(iter(value))}, or save it as a string."
    raise Refusal(f"{row.where}: {field!r} must be text, and is a {type(value).__name__}.", fix)
