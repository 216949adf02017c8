"""Building a causal language model without reading its weights into RAM."""

import copy
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from transformers import AutoModelForCausalLM, logging

from launcher.errors import Refusal, first_line

logging.disable_progress_bar()  # mapping a file takes no time worth a bar


def build(config: Any, dtype: torch.dtype, trust_remote_code: bool, **options: Any) -> Any:
    try:
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code, **options
        )
    except ValueError as error:
        raise Refusal(f"cannot build {config.model_type} as a causal language model: {first_line(error)}") from None


def load_mapped(folder: Path, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """A model whose parameters are views of its files, in their stored dtype, with buffers made for `dtype`.

    transformers copies only what it has to convert. So each rank can cast, quantise and shard one block at a time,
    and ranks on a node share one page cache.
    """
    as_stored = copy.deepcopy(config)
    as_stored.dtype = None  # or `auto` would trust the config over the file, and copy
    stored, report = AutoModelForCausalLM.from_pretrained(
        folder, config=as_stored, dtype="auto", trust_remote_code=trust_remote_code, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise Refusal(f"{folder} has no weights for {', '.join(missing[:3])}, which would start out random.")
    with init_empty_weights(include_buffers=False):
        model = build(stored.config, dtype, trust_remote_code)
    for name, tensor in (*stored.named_parameters(remove_duplicate=False), *_persistent_buffers(stored)):
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, tensor)
    model.generation_config, model.name_or_path = stored.generation_config, stored.name_or_path
    return model


def stored_tensors(folder: Path, names: list[str]) -> list[torch.Tensor]:
    """Those of these tensors that the folder's safetensors files hold, mapped rather than read."""
    found = []
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            keys = file.keys()
            found += [file.get_tensor(key) for key in keys if any(f".{key}".endswith(f".{name}") for name in names)]
    return found


def _persistent_buffers(model: Any) -> list[tuple[str, torch.Tensor]]:
    saved = model.state_dict().keys()
    return [(name, buffer) for name, buffer in model.named_buffers() if name in saved]


@torch.no_grad()
def grow_vocabulary(model: Any, size: int) -> None:
    """New tokens start as the mean of the old, which leaves the model's predictions nearly as they were."""
    rows = model.get_input_embeddings().weight.shape[0]
    if size > rows:
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[rows:] = layer.weight[:rows].mean(dim=0, dtype=torch.float32)
