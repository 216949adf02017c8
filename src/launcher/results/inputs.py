"""`inputs/`: the model's small files as a run used them. Results are made from these, not from the base's."""

import re
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from launcher.errors import Refusal
from launcher.files import building_folder
from launcher.models import hub
from launcher.models.adapter_files import StartingAdapter
from launcher.models.processor import copy_processor, write_processor
from launcher.models.tokenizer import load_tokenizer
from launcher.spec.schema import Model, Spec

_BASE, _ADAPTER_WEIGHTS = "base", "adapter_weights.safetensors"
_LARGEST_FILE = 2**27
# Weights in any format, what describes them, and what a trainer left. Each would be untrue of the result.
_STALE = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx(_data)?|h5|msgpack|ot|tflite|npz|pkl)(\.index\.json)?"
    r"|\..*|README\.md|params\.json|adapter_config\.json|config_changes\.json|.*quant.*config\.json|trainer_state\.json"
)
_DATA = re.compile(r".*\.(jsonl|[ct]sv|parquet|arrow|log)|events\.out\..*")  # no part of a model, and perhaps private
_SETTINGS = re.compile(r"(generation_|.*processor_)?config\.json|.*\.py")


def small_files(folder: Path) -> dict[str, Path]:
    """All of a model's folder that is still true once its weights have changed, whether or not we know what it is."""
    files = [*folder.iterdir(), *folder.glob("additional_chat_templates/*.jinja")]
    return {
        str(file.relative_to(folder)): file
        for file in sorted(files)
        if file.is_file() and file.stat().st_size <= _LARGEST_FILE
        if not _STALE.fullmatch(file.name) and not _DATA.fullmatch(file.name)
    }


def copy_files(files: dict[str, Path], target: Path) -> None:
    for name, file in files.items():
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target / name)


def _base_files(model: Model) -> dict[str, Path]:
    return small_files(hub.snapshot(model.name or "", model.revision, weights=False))


def _settings_among(files: dict[str, Path]) -> dict[str, Path]:
    return {name: file for name, file in files.items() if _SETTINGS.fullmatch(name)}


def save_inputs(spec: Spec, target: Path) -> None:
    model, files = spec.model, _base_files(spec.model)
    with building_folder(target) as partial:
        copy_files(_settings_among(files), partial)
        load_tokenizer(model).save_pretrained(partial)
        if model.media:
            write_processor(spec, partial)
        (partial / _BASE).mkdir()
        copy_files(files, partial / _BASE)
        if model.adapter:  # those that stay frozen are in no checkpoint
            save_file(StartingAdapter(spec).whole_weights, partial / _ADAPTER_WEIGHTS)


class Inputs:
    """Reads them back. What a run has not kept, or before it begins, comes from the originals."""

    def __init__(self, spec: Spec, kept: Path | None = None) -> None:
        self.spec, self.model, self.kept = spec, spec.model, kept if kept and kept.is_dir() else None

    @cached_property
    def files(self) -> dict[str, Path]:
        if self.kept and (self.kept / _BASE).is_dir():
            return small_files(self.kept / _BASE)
        hub.complete_snapshot(self.model.name or "", self.model.revision)
        return _base_files(self.model) | (_settings_among(small_files(self.kept)) if self.kept else {})

    @cached_property
    def tokenizer(self) -> Any:
        """With the recipe's template and tokens."""
        return load_tokenizer(self.model, self.kept)

    def write_processor(self, target: Path) -> None:
        """As the run used it. A run on text leaves the base's as it is."""
        if self.model.media and self.kept:
            copy_processor(self.kept, target)

    def adapter_weights(self) -> dict[str, Tensor]:
        """Whole weights that came with the starting adapter."""
        if self.kept and (self.kept / _ADAPTER_WEIGHTS).is_file():
            return load_file(self.kept / _ADAPTER_WEIGHTS)
        try:
            return StartingAdapter(self.spec).whole_weights if self.model.adapter else {}
        except Refusal:  # it has gone, and the run kept nothing of it. Few adapters have any such weights
            return {}
