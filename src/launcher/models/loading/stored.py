"""A checkpoint's tensors: mapped from its files, and under the names that the model has for them."""

import copy
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from launcher.compat.transformers import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    get_model_conversion_mapping,
    rename_source_key,
)
from launcher.errors import Refusal, first_line
from launcher.models.hub import read_entry
from launcher.models.loading.deferred import Deferred, Stored, sources_of, value_of

Part = tuple[str, str, Stored]
"""One input of a conversion: its key, the pattern that it matched, and its value."""


def _files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / each for each in sorted(set(read_entry(index, "weight_map").values()))]
    raise Refusal(f"{folder} has no model.safetensors, and no index of its shards.")


def mapped_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in _files(folder):
        try:
            if path.suffix == ".bin":
                tensors |= torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                continue
            with safe_open(path, "pt") as file:
                tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
            raise Refusal(f"cannot read {path}: {first_line(error)}", "Download or copy it again.") from None
    return tensors


def _convert(converter: Any, target: str, parts: list[Part], model: Any, shapes_only: bool) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern, stored in parts:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="meta") if shapes_only else value_of(stored)
        converter.add_tensor(target, key, pattern, tensor)
    del tensor
    made = converter.convert(target, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _converted(converter: Any, target: str, parts: list[Part], model: Any) -> dict[str, Stored]:
    def make(name: str) -> Tensor:
        return _convert(converter, target, parts, model, shapes_only=False)[name]

    sources = [source for *_, stored in parts for source in sources_of(stored)]
    try:
        shapes = _convert(converter, target, parts, model, shapes_only=True)
    except (RuntimeError, ValueError, KeyError) as error:
        raise Refusal(
            f"the model's files lack a part of {target}, or have one of another shape: {first_line(error)}"
        ) from None
    # Scales have their weights' shapes, and so go through the same conversion.
    of_scales: list[Any] = [(key, pattern, getattr(stored, "scales", None)) for key, pattern, stored in parts]
    scales: dict[str, Any] = (
        _converted(converter, target, of_scales, model) if all(each[2] for each in of_scales) else {}
    )
    return {
        name: Deferred(each.shape, each.dtype, sources, partial(make, name), scales.get(name))
        for name, each in shapes.items()
    }


@dataclass(frozen=True)
class Source:
    """Tensors of the files, and the model's weights that they are. Most are one and one; fused experts are many."""

    keys: list[str]
    weights: dict[str, Stored]
    as_stored: Callable[[dict[str, Tensor]], dict[str, Tensor]]
    """From values for all of `weights` to the files' tensors."""


def _renamed(key: str, name: str, stored: Stored) -> Source:
    return Source([key], {name: stored}, lambda values: {key: values[name]})


def _unconvert(converter: Any, parts: list[Part], model: Any, values: dict[str, Tensor]) -> dict[str, Tensor]:
    reverse = converter.reverse_transform()
    for name in sorted(values, key=dot_natural_key):
        target, pattern = reverse.rename_source_key(name)
        reverse.add_tensor(target, name, pattern, values[name])
    made = reverse.convert(target, model=model, config=model.config)
    # Their names lack the files' other renamings, so they are paired with the files' by pattern and order.
    waiting: dict[str, list[Tensor]] = {}
    for name in sorted(made, key=dot_natural_key):
        tensor = made[name][0] if isinstance(made[name], list) else made[name]
        waiting.setdefault(converter.rename_source_key(name)[1], []).append(tensor)
    return {key: waiting[pattern].pop(0) for key, pattern, _ in parts}


def sources_for(stored: dict[str, Stored], model: Any) -> list[Source]:
    """By transformers' own rules for renaming and fusing. Keys for which the model has no place are left out."""
    rules, places, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    found, conversions = list[Source](), dict[str, list[Part]]()
    for key in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, prefix, places)
        if target not in places and key in places:
            target, pattern = key, None
        if target in places and pattern is None:
            found.append(_renamed(key, target, stored[key]))
        elif target in places:
            conversions.setdefault(target, []).append((key, pattern, stored[key]))
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    pristine = copy.deepcopy(model) if conversions else None  # rules look at it later, when this one has adapters
    for target, parts in conversions.items():
        converter, keys = by_pattern[parts[0][1]], [key for key, *_ in parts]
        weights = _converted(converter, target, parts, pristine)
        found.append(Source(keys, weights, partial(_unconvert, converter, parts, pristine)))
    return found


def for_model(stored: dict[str, Stored], model: Any) -> dict[str, Stored]:
    return {name: weight for source in sources_for(stored, model) for name, weight in source.weights.items()}


def stored_tensors(folder: Path, name: str) -> list[Tensor]:
    """Those whose names end so."""
    return [tensor for key, tensor in mapped_tensors(folder).items() if f".{key}".endswith(f".{name}")]
