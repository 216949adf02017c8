"""YAML read without YAML's guesses: `12:00:00` and `no` stay text until a key's type says what they are."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from launcher.decoding import open_text
from launcher.errors import Refusal, first_line

LARGEST_FILE = 2**18
_MOST_VALUES, MOST_CHARACTERS = 10_000, 2**20  # aliases can make a small file expand without bound
DEEPEST = 24


class Quoted(str):
    """A scalar that was written in quotes, and so is never null or a number under an open key."""


class InBrackets(list[Any]):
    """A list of unquoted items written as `[a, b]`, with the text that YAML split."""

    source: str


@dataclass(frozen=True)
class Entry:
    """A value, with the line of its key."""

    value: Any
    line: int


def read_mapping(path: Path) -> dict[str, Entry]:
    try:
        with open_text(path) as file:
            text = file.read(LARGEST_FILE + 1)
    except (OSError, UnicodeError) as error:
        raise Refusal(f"cannot read {path}: {first_line(error)}.") from None
    if len(text) > LARGEST_FILE:
        raise Refusal(f"{path} is over {LARGEST_FILE // 1024} KiB, too large for a recipe or hardware file.")
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    return parse_mapping(re.sub("(?m)(^|:)[ \u00a0]+", lambda match: match[0].replace("\u00a0", " "), text), path)


def parse_mapping(text: str, path: Path) -> dict[str, Entry]:
    """The top-level mapping. Nested mappings are dicts of entries too; lists hold bare values."""
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
        mapping = {} if root is None else _Converter(path).convert(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Refusal(
            f"{path}, line {line}: not valid YAML: {error.problem}.",
            "Indent with spaces, put a space after each colon, and quote values that hold `: ` or start with a symbol.",
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise Refusal(f"cannot read {path}: {first_line(error)}.") from None
    if not isinstance(mapping, dict):
        raise Refusal(f"{path} must hold lines of `key: value`, with a space after each colon.")
    return mapping


def check_expansion(root: yaml.Node, path: Path) -> None:
    """Refuses another tool's YAML whose aliases expand past the limits on recipes."""
    _Converter(path, keys_may_repeat=True).convert(root)


def read_text(text: str, where: str) -> Any:
    """A YAML value typed on the command line."""
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
        return root and bare(_Converter(where).convert(root))
    except (yaml.YAMLError, RecursionError):
        raise Refusal(f"{where}: {text!r} is not valid YAML or JSON.") from None


def bare(value: Any) -> Any:
    """A value without its line numbers."""
    return {name: bare(entry.value) for name, entry in value.items()} if isinstance(value, dict) else value


class _Converter:
    def __init__(self, path: Path | str, keys_may_repeat: bool = False) -> None:
        self.path, self.keys_may_repeat = path, keys_may_repeat
        self.values = self.characters = 0

    def convert(self, node: yaml.Node, depth: int = 0) -> Any:
        self.values += 1
        if self.values > _MOST_VALUES:
            raise Refusal(f"{self.path} expands to more than {_MOST_VALUES:,} values.")
        if depth > DEEPEST:
            raise Refusal(f"{self.path}, line {node.start_mark.line + 1}: values are nested more than {DEEPEST} deep.")
        if isinstance(node, yaml.ScalarNode):
            self.characters += len(node.value)
            if self.characters > MOST_CHARACTERS:
                raise Refusal(f"{self.path} expands to more than {MOST_CHARACTERS:,} characters.")
            return Quoted(node.value) if node.style else node.value
        if isinstance(node, yaml.SequenceNode):
            items = [bare(self.convert(item, depth + 1)) for item in node.value]
            if not (node.flow_style and all(type(item) is str for item in items)):
                return items
            listed = InBrackets(items)
            listed.source = (node.start_mark.buffer or "")[node.start_mark.index : node.end_mark.index]
            return listed
        mapping: dict[str, Entry] = {}
        for key, value in node.value:
            name, line = str(self.convert(key, depth + 1)), key.start_mark.line + 1
            if name in mapping and not self.keys_may_repeat:
                raise Refusal(
                    f"{self.path}, line {line}: {name} is already set on line {mapping[name].line}. Keep one."
                )
            mapping[name] = Entry(self.convert(value, depth + 1), line)
        return mapping
