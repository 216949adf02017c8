"""A recipe's `stages:`. Each is a run of its own, which by default starts from the one before it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.errors import Refusal
from launcher.spec.layers import Layer, Override, key_of, mapping_layer
from launcher.spec.run_as_model import STAGE, named_models, renamed
from launcher.spec.schema import Spec
from launcher.spec.yaml_file import Entry

Stages = dict[str, Spec]
"""In order, by the names of their folders."""
_MOST = 32
_EXAMPLE = "Write them like `stages: [{objective: sft, data.path: a.jsonl}, {objective: dpo, data.path: b.jsonl}]`."
_ONLY_FOR_THE_FIRST = {"model.revision": None, "model.adapter": None, "model.add_tokens": (), "model.add_words": ()}


def _with_lines(value: Any, line: int) -> Any:
    """A list's items have lost theirs."""
    if not isinstance(value, dict):
        return value
    return {name: Entry(_with_lines(each, line), line) for name, each in value.items()}


def _named(path: Path, entry: Entry) -> list[tuple[str, Any]]:
    if isinstance(entry.value, dict):
        return [(name, each.value) for name, each in entry.value.items()]
    if not isinstance(entry.value, list) or not all(isinstance(each, dict) for each in entry.value):
        raise Refusal(f"{path}, line {entry.line}: stages takes a list of mappings.", _EXAMPLE)
    names = [str(each.pop("name", each.get("objective", "sft"))) for each in entry.value]
    return [(name, _with_lines(each, entry.line)) for name, each in zip(names, entry.value, strict=True)]


def stage_layers(path: Path, entry: Entry) -> dict[str, Layer]:
    """Each stage's own keys, by its name."""
    layers, where = dict[str, Layer](), f"{path}, line {entry.line}"
    for name, mapping in _named(path, entry):
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", name, re.ASCII) or not isinstance(mapping, dict):
            raise Refusal(f"{where}: the stage {name[:40]!r} needs a one-word name, and keys under it.", _EXAMPLE)
        if name in layers:
            raise Refusal(f"{where}: two stages are called {name}.", "Give each a `name:` of its own.")
        layers[name] = mapping_layer("recipe", path, mapping, f" (stage {name})")
        if "output_dir" in layers[name].origins:
            raise Refusal(f"{where}: the stage {name} sets output_dir.", "Give one for all. Each gets a folder in it.")
    if not 1 <= len(layers) <= _MOST:
        raise Refusal(f"{where}: a recipe may have 1 to {_MOST} stages, and this has {len(layers)}.")
    return layers


def split_arguments(arguments: Sequence[Override]) -> tuple[list[Override], dict[str, list[Override]], str | None]:
    """Those for every stage; those of `stages.NAME.KEY` by their stage; and the one that `stage=NAME` runs alone."""
    common, own, chosen = list[Override](), dict[str, list[Override]](), None
    for argument in arguments:
        key = key_of(argument)
        if key == "stage":
            chosen = argument.partition("=")[2] if isinstance(argument, str) else str(argument[1])
        elif match := re.match(r"stages\.([^.]+)\.", key):
            inner = key.removeprefix(match[0])
            if inner.startswith(("hardware", "output_dir", "recipe")):
                raise Refusal(f"{inner} is the same for all stages, since they run as one job.", f"Use {inner}=….")
            for_it = argument.replace(match[0], "", 1) if isinstance(argument, str) else (inner, argument[1])
            own.setdefault(match[1], []).append(for_it)
        else:
            common.append(argument)
    return common, own, chosen


def after(spec: Spec, previous: str, own_keys: set[str]) -> Spec:
    """It starts from the stage `previous`, unless it names a model itself."""
    if "model.name" in own_keys and not (spec.model.name or "").startswith(STAGE):
        return spec
    changes = {"model.name": STAGE + previous, **_ONLY_FOR_THE_FIRST}
    return spec.replace({key: value for key, value in changes.items() if key not in own_keys})


def with_folder_names(spec: Spec, earlier: Sequence[str]) -> Spec:
    """`stage:sft` becomes `stage:1-sft`."""
    folders = {STAGE + each.partition("-")[2]: STAGE + each for each in earlier}
    for key, name in named_models(spec):
        if name.startswith(STAGE):
            if name not in folders:
                others = f"Choose from: {', '.join(folders)}." if folders else "Name a model or a run in its place."
                raise Refusal(f"{key} names {name}, and no such stage runs before this one.", others)
            spec = renamed(spec, key, name, folders[name])
    return spec
