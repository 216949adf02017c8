"""YAML and JSON files as flat settings with their lines."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import hjson

from launcher.doctor.finding import Setting, Settings
from launcher.errors import Refusal
from launcher.spec.yaml_file import Entry, parse_mapping

_ACCELERATE = {"distributed_type", "compute_environment", "num_processes", "fsdp_config", "deepspeed_config"}
_DEEPSPEED = {
    "zero_optimization",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
}


@dataclass(frozen=True)
class Config:
    path: Path
    kind: Literal["accelerate", "deepspeed", "model", "other"]
    settings: Settings


def _flatten(mapping: dict[str, Entry], prefix: str, file: str, into: Settings) -> Settings:
    for name, entry in mapping.items():
        into[prefix + name] = Setting(
            bool(entry.value) if isinstance(entry.value, dict) else entry.value, file, entry.line
        )
        if isinstance(entry.value, dict):
            _flatten(entry.value, f"{prefix}{name}.", file, into)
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


def read_config(path: Path, text: str) -> Config:
    mapping = (
        _located(_parse_json(text, path), text, 0) if path.suffix.lower() == ".json" else parse_mapping(text, path)
    )
    settings = _flatten(mapping, "", str(path), {}) if isinstance(mapping, dict) else {}
    if "model_type" in settings:
        return Config(path, "model", settings)
    if _ACCELERATE & settings.keys():
        return Config(path, "accelerate", settings)
    is_deepspeed = _DEEPSPEED & settings.keys() or {"fp16.enabled", "bf16.enabled"} & settings.keys()
    return Config(path, "deepspeed" if is_deepspeed else "other", settings)
