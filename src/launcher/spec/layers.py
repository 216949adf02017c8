"""One layer of settings, from a file or the command line, checked before anything is composed."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.errors import Refusal
from launcher.spec.keys import NULLS, SOURCES, all_keys, find_key, keys_under, read_untyped
from launcher.spec.library import is_global, is_group
from launcher.spec.schema import DATA_SOURCE_KEYS, RECIPE_FORMAT, Source
from launcher.spec.yaml_file import Entry, bare, read_mapping

Override = str | tuple[str, Any]
"""As on the command line, or a key with its value."""

COMMAND_LINE = "command line"
EITHER_OR = (
    ("train.steps", "train.epochs"),
    ("train.global_batch_size", "train.global_batch_tokens"),
    ("data.path", SOURCES),
)
FILE_KEYS = ("task.target", "data.path", "eval.path", "model.chat_template")
_SOURCE_KEYS = [*DATA_SOURCE_KEYS, "eval.split"]
# Keys that describe one source, and mean nothing for the next.
_FOLLOWS = {
    "data.path": _SOURCE_KEYS,
    SOURCES: _SOURCE_KEYS,
    "eval.path": [f"eval.{name}" for name in Source.model_fields if name not in ("path", "split")],
    "model.name": ["model.revision"],
}


def _as_text(value: Any) -> Any:
    """OmegaConf takes no subclass of str."""
    if isinstance(value, dict):
        return {name: _as_text(item) for name, item in value.items()}
    return [_as_text(item) for item in value] if isinstance(value, list) else str(value)


def escape(value: Any) -> Any:
    """Keep OmegaConf from reading `${` in a value as an interpolation."""
    if isinstance(value, dict):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)
    return value


@dataclass
class Layer:
    """Dotted keys with their values, and the file and line that each came from."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    defaults: list[tuple[str, str]] = field(default_factory=list)
    stages: Entry | None = None
    removed: list[str] = field(default_factory=list)
    """Keys that go back to their defaults."""

    def reset(self, name: str) -> None:
        """`~KEY`, or `~SECTION` for all of its keys."""
        if keys_under(name) or not is_group(name):
            for key in keys_under(name) or [name]:
                found = find_key(key, COMMAND_LINE)
                self.values = {
                    each: value for each, value in self.values.items() if not f"{each}.".startswith(f"{key}.")
                }
                self.values |= {} if found.is_open else {key: found.default}
                self.origins.pop(key, None)
                self.removed.append(key)

    def set(self, name: str, raw: Any, where: str, *, interpolate: bool) -> None:
        key = find_key(name, where)
        if name in self.values and where != COMMAND_LINE:
            raise Refusal(f"{where}: {name} is already set at {self.origins[name]}. Keep one.")
        self.origins[name] = where
        if interpolate and "${" in str(raw):
            self.values[name] = Pending(read_untyped(raw) if key.is_open else _as_text(raw))
        elif not key.is_open:
            self.values[name] = key.read(raw, where)
        elif name != key.name:
            self.values[name] = read_untyped(raw)
        else:
            raise Refusal(f"{where}: set these one by one, as {name}.NAME=VALUE.")

    def with_resets(self, same_data: bool = False) -> "Layer":
        """Make this layer also undo what it replaces, so that plain merging gives the right answer."""
        for pair in EITHER_OR:
            chosen = [name for name in pair if self.values.get(name)]
            if len(chosen) == 2:
                raise Refusal(f"{self.origins[pair[1]]}: {pair[0]} and {pair[1]} say the same thing. Keep one.")
            if chosen:
                self.values |= {name: all_keys()[name].default for name in pair if name not in chosen}
        for leader, followers in _FOLLOWS.items():
            if self.values.get(leader) and not (same_data and leader == "data.path"):
                self.values = {name: all_keys()[name].default for name in followers} | self.values
        return self


@dataclass(frozen=True)
class Pending:
    """A value with an interpolation, whose type can be checked only after composing."""

    raw: Any


def key_of(override: Override) -> str:
    return (override.partition("=")[0] if isinstance(override, str) else override[0]).lstrip("+~")


def command_line_layer(arguments: Sequence[Override], same_data: bool = False) -> tuple[Layer, dict[str, str]]:
    """The overrides, and apart from them the choice of a file for `recipe`, `hardware` and each other group.

    With `same_data`, as on resuming, a new `data.path` is the old data in a new place.
    """
    layer, files = Layer(), dict[str, str]()
    for argument in arguments:
        name = key_of(argument)
        if isinstance(argument, str) and argument.startswith("~"):
            files.pop(name, None)
            layer.reset(name)
            continue
        raw = _typed_value(argument) if isinstance(argument, str) else argument[1]
        if is_group(name):
            files[name] = str(raw)
            continue
        quoted = isinstance(argument, str) and re.fullmatch(r"'[^']*'|\"[^\"]*\"", raw)
        layer.set(
            name,
            raw[1:-1] if quoted and not find_key(name, COMMAND_LINE).is_open else raw,
            COMMAND_LINE,
            interpolate=False,
        )
    return layer.with_resets(same_data), files


def _typed_value(argument: str) -> str:
    name, equals, raw = argument.lstrip("+").partition("=")
    if name.startswith("-") or not equals:
        if not is_group(name.lstrip("-")) and (equals or name.startswith("--")):
            name = find_key(name.lstrip("-").replace("-", "_"), COMMAND_LINE).name
        example = f"{name.lstrip('-')}={raw or 'VALUE'}" if argument.startswith("--") else "recipe=quickstart"
        raise Refusal(f"{argument!r} is not KEY=VALUE.", f"Write settings like {example}.")
    return raw


def _flatten(mapping: dict[str, Entry], prefix: str) -> Iterator[tuple[str, Entry]]:
    for name, entry in mapping.items():
        dotted = prefix + name
        key = all_keys().get(dotted)
        holds_keys = bool(keys_under(dotted)) or (key is not None and key.is_open)
        if holds_keys and isinstance(entry.value, dict):
            yield from _flatten(entry.value, dotted + ".")
        elif not (holds_keys and entry.value in NULLS):
            yield dotted, entry


def beside(recipe: Path, key: str, value: Any) -> Any:
    """A relative path means the file beside the recipe, if there is one."""
    if key not in FILE_KEYS or not isinstance(value, str):
        return value
    name, colon, attribute = value.rpartition(":") if key == "task.target" else (value, "", "")
    return f"{recipe.parent / name}{colon}{attribute}" if os.path.isfile(recipe.parent / name) else value


def _defaults(group: str, path: Path, entry: Entry) -> Iterator[tuple[str, str]]:
    """As in Hydra, `NAME` is of the same group, and `GROUP: NAME` of another."""
    for item in entry.value if isinstance(entry.value, list) else [None]:
        other, name = next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else (group, item)
        other = other.removeprefix("override ").lstrip("/")
        if not isinstance(name, str) or not is_group(other) or (other == "hardware" and group == "recipe"):
            raise Refusal(
                f"{path}, line {entry.line}: defaults takes a list of {group} names, as in `defaults: [NAME]`.",
                "An item may also choose from a folder in ./conf, as in `lora: wide`.",
            )
        yield other, str(name)


def file_layer(group: str, path: Path) -> Layer:
    mapping = read_mapping(path)
    if (version := mapping.pop("format", None)) and version.value != str(RECIPE_FORMAT):
        raise Refusal(f"{path} has format {version.value}, and this version reads {RECIPE_FORMAT}. Upgrade launch.")
    defaults, stages = mapping.pop("defaults", None), mapping.pop("stages", None) if group == "recipe" else None
    layer = mapping_layer(group, path, mapping)
    layer.defaults, layer.stages = list(_defaults(group, path, defaults)) if defaults else [], stages
    return layer


def mapping_layer(group: str, path: Path, mapping: dict[str, Entry], part: str = "") -> Layer:
    """`part` follows the line in messages."""
    layer = Layer()
    section = group.replace("/", ".")
    is_whole = not keys_under(section) or is_global(path) or all(name.partition(".")[0] == section for name in mapping)
    for name, entry in _flatten(mapping, "" if is_whole else f"{section}."):
        where = f"{path}, line {entry.line}{part}"
        if group == "recipe" and name.partition(".")[0] == "hardware":
            raise Refusal(
                f"{where}: a recipe says nothing of hardware, so that it runs anywhere.",
                "Put this in ./conf/hardware/NAME.yaml and pass hardware=NAME, or set it on the command line.",
            )
        layer.set(name, beside(path, name, bare(entry.value)), where, interpolate=True)
    return layer.with_resets()
