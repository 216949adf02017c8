"""A result's `config.json` and `generation_config.json`: the base's own, with only what training changed.

Saving them through transformers would drop what it does not know, and write what its earlier versions misread.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from launcher.errors import Refusal, first_line
from launcher.models.config import read_config
from launcher.results.blueprint import Blueprint
from launcher.results.trained import TrainedModel

Settings = dict[str, Any]
_GENERATION = "generation_config.json"
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_ROPE = "rope_parameters"
_OLD_ROPE = ("rope_theta", "rope_scaling", "rope_local_base_freq")


def read_json(file: Path) -> Settings:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise Refusal(f"cannot read {file}: {first_line(error)}", "Download or copy it again.") from None


@contextmanager
def editing(file: Path) -> Iterator[Settings]:
    """A file that nothing changes keeps its bytes, or stays absent."""
    settings = read_json(file) if file.is_file() else {}
    before = json.dumps(settings)
    yield settings
    if json.dumps(settings) != before:
        file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _text_part(settings: Settings, config: Any) -> Settings:
    """Where the file has the language model's settings. Some multimodal models have them at the top."""
    text = config.get_text_config()
    for name in config.sub_configs:
        if getattr(config, name, None) is text and isinstance(settings.get(name), dict):
            return settings[name]
    return settings


def _old_rope(rope: Settings) -> Settings:
    """As transformers 4 spells it, which llama.cpp's converter runs on. It would silently take its default base."""
    if "rope_theta" not in rope:  # one for each kind of layer
        local = (rope.get("sliding_attention") or {}).get("rope_theta")
        own = _old_rope(rope["full_attention"]) if rope.get("full_attention") else {}
        return own | ({"rope_local_base_freq": local} if local else {})
    top = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    scaling = {name: value for name, value in rope.items() if name not in top}
    return top | {"rope_scaling": None if scaling in ({}, {"rope_type": "default"}) else scaling}


def _write_rope(blueprint: Blueprint, target: Path) -> None:
    rope, file = blueprint.config.get_text_config().rope_parameters, target / "config.json"
    for old in (_old_rope(rope), {}):  # the old names go only where today's transformers reads the same with them
        with editing(file) as settings:
            text = _text_part(settings, blueprint.config)
            for name in _OLD_ROPE:
                text.pop(name, None)
            text |= {_ROPE: rope} | old
        with suppress(Refusal):
            if read_config(target, blueprint.trusted).get_text_config().rope_parameters == rope:
                return


def write_config(trained: TrainedModel, dtype: torch.dtype, target: Path) -> None:
    """Edits the copy of the base's that is in `target`."""
    blueprint, eos = trained.blueprint, trained.blueprint.tokenizer.eos_token_id
    with editing(target / "config.json") as settings:
        text = _text_part(settings, blueprint.config)
        text |= blueprint.changes
        text |= {"vocab_size": trained.rows} if trained.is_resized else {}
        for part in (settings, text):
            part.pop("quantization_config", None)
            part.pop("_name_or_path", None)  # it may be a folder on someone's machine
            names = [name for name in ("dtype", "torch_dtype") if name in part] or ["dtype"] * (part is settings)
            part |= dict.fromkeys(names, str(dtype).removeprefix("torch."))
            if trained.unties_head:
                part["tie_word_embeddings"] = False
            if "eos_token_id" in part and eos not in _as_list(part["eos_token_id"]):
                part["eos_token_id"] = eos
            if "bos_token_id" in part and blueprint.spec.model.bos_token:
                part["bos_token_id"] = blueprint.tokenizer.bos_token_id
        if blueprint.head_config:
            settings.pop("num_labels", None)
            settings.pop("problem_type", None)
            text["pad_token_id"] = blueprint.head_config["pad_token_id"]
            settings |= blueprint.head_config | {"architectures": [type(trained.model).__name__]}
        elif not settings.get("architectures") or settings["architectures"][0].endswith("Classification"):
            settings["architectures"] = [type(trained.model).__name__]
    if text.get(_ROPE):
        _write_rope(blueprint, target)


def _generation_settings(blueprint: Blueprint) -> Settings:
    """Generation must stop at the end token that was trained, and still at the base's."""
    if file := blueprint.inputs.files.get(_GENERATION):
        settings = read_json(file)
    else:
        ids = {name: getattr(blueprint.own_config.get_text_config(), name, None) for name in _SPECIAL_IDS}
        settings = {name: value for name, value in ids.items() if value is not None}
    if blueprint.spec.model.bos_token:
        settings["bos_token_id"] = blueprint.tokenizer.bos_token_id
    stops = _as_list(settings.get("eos_token_id"))
    if (eos := blueprint.tokenizer.eos_token_id) not in stops:
        settings["eos_token_id"] = [eos, *stops]
        settings.pop("_from_model_config", None)  # or transformers 4 would make it anew from config.json
    return settings


def generation_config(blueprint: Blueprint) -> Any:
    return GenerationConfig.from_dict(_generation_settings(blueprint))


def write_generation_config(blueprint: Blueprint, target: Path) -> None:
    with editing(target / _GENERATION) as settings:
        settings.clear()
        settings |= _generation_settings(blueprint)
