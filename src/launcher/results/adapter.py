"""Writing an adapter in peft's format."""

import json
import os
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from launcher.models import hub
from launcher.models.adapter_files import CHANGES_FILE, PREFIX
from launcher.models.adapters import TRAINED
from launcher.models.towers import is_multimodal
from launcher.results.blueprint import Blueprint
from launcher.results.trained import TrainedModel
from launcher.run.results import base_name


def base_changes(blueprint: Blueprint) -> dict[str, object]:
    """Arguments for the base's `from_pretrained`, since an adapter has no config of its own."""
    if not is_multimodal(blueprint.base.config):
        return blueprint.changes | blueprint.head_config
    labels = dict(blueprint.head_config)
    text = blueprint.changes | ({"pad_token_id": labels.pop("pad_token_id")} if labels else {})
    return ({"text_config": text} if text else {}) | labels


def _tensors(trained: TrainedModel) -> dict[str, Tensor]:
    tensors = {}
    for name, value in trained.low_rank.items():
        key = name.replace(f".{TRAINED}.", ".")
        tensors[key.removesuffix(".weight") if "lora_magnitude_vector" in key else key] = value()
    # Whatever else is not as in the base: trained modules, a starting adapter's own weights, resized embeddings.
    for name in filter(trained.is_replaced, trained.ties):
        key = f"{trained.adapters[name][0]}.base_layer.weight" if name in trained.adapters else name
        tensors[key] = trained.before_adapting(name).clone()
    return {PREFIX + key: value for key, value in tensors.items()}


def write_adapter(trained: TrainedModel, working_dir: str, target: Path) -> None:
    blueprint, config = trained.blueprint, trained.adapted.peft_config[TRAINED]
    config.task_type = blueprint.head.peft_task_type
    config.modules_to_save = blueprint.whole_modules or None
    config.base_model_name_or_path = base_name(hub.location(trained.spec.model.name or ""), working_dir)
    config.revision, config.inference_mode = trained.spec.model.revision, True
    config.save_pretrained(os.fspath(target))
    save_file(_tensors(trained), target / "adapter_model.safetensors", metadata={"format": "pt"})
    if changes := base_changes(blueprint):
        (target / CHANGES_FILE).write_text(json.dumps(changes, indent=2) + "\n", encoding="utf-8")
