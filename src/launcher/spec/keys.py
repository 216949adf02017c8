"""The schema as a flat table of dotted keys, and reading text by a key's type."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from launcher.errors import Refusal
from launcher.settings import Expects, Section
from launcher.spec.derived import advice_for
from launcher.spec.lists import read_list
from launcher.spec.schema import Spec, WeightedSource
from launcher.spec.yaml_file import DEEPEST, Quoted, read_text

NULLS = ("null", "~", "")
SOURCES = "data.sources"


def _describe(annotation: Any) -> list[str]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return [next(item.text for item in arguments if isinstance(item, Expects))]
    if origin in (Union, UnionType):
        return [text for argument in arguments for text in _describe(argument)]
    if origin is Literal:
        return list(arguments)
    if origin is tuple:
        return [f"a list, each item {' or '.join(_describe(arguments[0]))}"]
    return {bool: ["true", "false"], NoneType: []}.get(annotation, ["a mapping"])


@dataclass(frozen=True)
class Key:
    """One key, such as `train.lr`. `read` turns what a user typed into its value."""

    name: str
    annotation: Any
    default: Any
    description: str

    @property
    def expects(self) -> str:
        *others, last = _describe(self.annotation)
        return f"{', '.join(others)} or {last}" if others else last

    @property
    def choices(self) -> list[str]:
        """The fixed words among its values."""
        inner = get_args(self.annotation)[0] if get_origin(self.annotation) is tuple else self.annotation
        return [each for each in _describe(inner) if " " not in each and each != "text"]

    @property
    def is_open(self) -> bool:
        """Whether any name may follow, as in `task.args.NAME`."""
        return get_origin(self.annotation) is dict

    def read(self, raw: Any, where: str) -> Any:
        """Turn text, or a list of text, into this key's type."""
        value = raw
        is_null = raw is None or (isinstance(raw, str) and not isinstance(raw, Quoted) and raw in NULLS)
        if self.name == SOURCES and not is_null:
            return _read_sources(raw, where)
        if isinstance(self.default, tuple):
            value = () if is_null else read_list(self.name, raw, where)
        elif is_null:
            value = None
        if isinstance(value, str) and value.lower() in self.choices:
            value = value.lower()
        try:
            return TypeAdapter(self.annotation).validate_python(_plain(value))
        except ValidationError:
            shown = "nothing" if is_null else repr(_plain(raw))[:200]
            raise Refusal(f"{where}: {self.name} takes {self.expects}, and got {shown}.") from None


def _read_sources(raw: Any, where: str) -> tuple[dict[str, Any], ...]:
    entries = read_text(raw, where) if isinstance(raw, str) else raw
    if not isinstance(entries, list):
        raise Refusal(
            f"{where}: {SOURCES} takes a list, such as [{{path: a.jsonl, weight: 3}}, {{path: b.csv, weight: 1}}]."
        )
    fields = {key.name: key for key in _walk(WeightedSource, "")}
    sources = []
    for number, entry in enumerate(entries, 1):
        given = entry if isinstance(entry, dict) else {"path": entry}
        place = f"{where}, entry {number} of {SOURCES}"
        if (unknown := given.keys() - fields.keys()) or not given.get("path"):
            problem = f"there is no key {min(unknown)}" if unknown else "it has no path"
            raise Refusal(f"{place}: {problem}.", f"An entry takes {', '.join(fields)}.")
        sources.append(
            {name: key.read(given[name], place) if name in given else key.default for name, key in fields.items()}
        )
    return tuple(sources)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, str) else value


def read_untyped(raw: Any) -> Any:
    """Under an open key, what reads as JSON is JSON, and the rest is text."""
    if isinstance(raw, list):
        return [read_untyped(item) for item in raw]
    if isinstance(raw, dict):
        return {name: read_untyped(item) for name, item in raw.items()}
    if isinstance(raw, Quoted):
        return str(raw)
    if not isinstance(raw, str):
        return raw
    try:
        value = json.loads(raw.lower() if raw in ("True", "False") else raw, parse_constant=str)
        if _depth(value) <= DEEPEST:
            return value
    except ValueError:
        return raw
    except RecursionError:
        pass
    raise Refusal(f"the value {raw[:30]}… is nested more than {DEEPEST} deep.")


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)


def _walk(section: type[Section], prefix: str) -> Iterator[Key]:
    hints = get_type_hints(section, include_extras=True)
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _walk(field.annotation, f"{prefix}{name}.")
        else:
            default = field.get_default(call_default_factory=True)
            yield Key(prefix + name, hints[name], default, field.description or "")


@cache
def all_keys() -> dict[str, Key]:
    return {key.name: key for key in _walk(Spec, "")}


def keys_under(section: str) -> list[str]:
    return [name for name in all_keys() if name.startswith(section + ".")]


def find_key(name: str, where: str) -> Key:
    """The key that `name` sets, or a refusal that names the key to use instead."""
    keys = all_keys()
    if name in keys:
        return keys[name]
    for key in keys.values():
        if key.is_open and re.fullmatch(re.escape(key.name) + r"(\.\w+)+", name):
            return key
    if inner := keys_under(name):
        raise Refusal(
            f"{where}: {name} is a group of keys and takes no value itself.",
            f"Use {', '.join(inner)}.",
            f"For {name}=NAME, write conf/{name}/NAME.yaml." if "." not in name else "",
        )
    if advice := advice_for(name):
        raise Refusal(f"{where}: there is no key {name}.", advice)
    leaf = name.rpartition(".")[2].lower()
    known = [*keys, "recipe", "hardware"]
    close = (
        difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.85)
        or [key for key in known if key.rpartition(".")[2] == leaf]
        or difflib.get_close_matches(name.lower(), known, n=2)
        or [key for key in known if difflib.get_close_matches(leaf, [key.rpartition(".")[2]], cutoff=0.75)]
    )
    hint = f"Did you mean {' or '.join(close)}?" if close else "`launch keys` lists them all."
    raise Refusal(f"{where}: there is no key {name}.", hint)
