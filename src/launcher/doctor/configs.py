"""YAML and JSON files as flat settings with their lines."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import hjson

from launcher.doctor.finding import Setting, Settings
from launcher.errors import Refusal
from launcher.spec.yaml_file import Entry, parse_mapping

Kind = Literal["accelerate", "deepspeed", "model", "recipe", "other"]
"""A recipe is Axolotl's or LLaMA-Factory's."""
_ACCELERATE = {"distributed_type", "compute_environment"}
_DEEPSPEED = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "fp16.enabled", "bf16.enabled"}
_LLAMA_FACTORY = {"stage", "finetuning_type", "template"}


@dataclass(frozen=True)
class Config:
    """A YAML or JSON file. Nested keys are joined with dots, as in `zero_optimization.stage`."""

    path: Path
    kind: Kind
    settings: Settings
    source: str
    is_json: bool


def _flatten(mapping: dict[str, Entry], prefix: str, file: str, into: Settings) -> Settings:
    for name, entry in mapping.items():
        if isinstance(entry.value, dict):
            into[prefix + name] = Setting(file, entry.line, bool(entry.value))  # a section is on if it holds anything
            _flatten(entry.value, f"{prefix}{name}.", file, into)
        else:
            into[prefix + name] = Setting(file, entry.line, entry.value)
    return into


def _located(value: Any, text: str, start: int) -> Any:
    """Parsed JSON with each key's line, found by searching on from its parent's."""
    if not isinstance(value, dict):
        return value
    mapping = {}
    for name, inner in value.items():
        start = max(start, text.find(f'"{name}"', start))
        mapping[name] = Entry(_located(inner, text, start), text.count("\n", 0, start) + 1)
    return mapping


def _parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if "model_type" not in text and text.rstrip().endswith("}"):
            try:
                return hjson.loads(text)  # as DeepSpeed does, which lets comments and trailing commas pass
            except (ValueError, IndexError):
                pass
        raise Refusal(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None


def _kind(keys: set[str], is_json: bool) -> Kind:
    """By keys that only that kind has. Recipes share many with the others, so they come first."""
    if "base_model" in keys or ("model_name_or_path" in keys and keys & _LLAMA_FACTORY):
        return "recipe"
    if is_json and "model_type" in keys:
        return "model"
    if keys & _ACCELERATE or {"num_processes", "num_machines"} <= keys:
        return "accelerate"
    return "deepspeed" if "zero_optimization" in keys or (is_json and keys & _DEEPSPEED) else "other"


def is_launch_config(text: str) -> bool:
    """For a file that does not parse: whether a launcher would be the one to fail on it."""
    is_template = re.search(r'":\s*\$?\{?[A-Z][A-Z_]{2,}', text)
    return not is_template and any(key in text for key in (*_ACCELERATE, *_DEEPSPEED, '"model_type"'))


def read_config(path: Path, text: str, is_json: bool) -> Config:
    mapping = _located(_parse_json(text, path), text, 0) if is_json else parse_mapping(text, path)
    settings = _flatten(mapping, "", str(path), {}) if isinstance(mapping, dict) else {}
    return Config(path, _kind(set(settings), is_json), settings, text, is_json)
