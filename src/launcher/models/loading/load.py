"""Building a causal language model without reading its weights into RAM."""

import copy
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, GenerationConfig

from launcher.compat.transformers import optional_weight_patterns
from launcher.errors import Refusal, first_line
from launcher.models import llama4
from launcher.models.blocks import find_blocks
from launcher.models.loading.deferred import Stored, as_parameter, materialise, value_of
from launcher.models.loading.prequantized import dequantised
from launcher.models.loading.stored import for_model, mapped_tensors
from launcher.models.towers import drop_towers, whole_class

transformers.logging.disable_progress_bar()  # mapping a file takes no time worth a bar


def auto_class(config: Any, whole: bool = False) -> Any:
    """The causal class where there is one, which for some multimodal checkpoints is their language model alone."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal |= "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    return (whole_class(config) if whole or not is_causal else None) or AutoModelForCausalLM


def build(config: Any, dtype: torch.dtype, trust_remote_code: bool, whole: bool = False, **options: Any) -> Any:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    try:
        model = auto_class(config, whole).from_config(
            config, dtype=dtype, trust_remote_code=trust_remote_code, **options
        )
    except (ValueError, ImportError) as error:
        raise Refusal(f"cannot build {config.model_type} as a causal language model: {first_line(error)}") from None
    llama4.describe_experts(model)
    return model


def empty_model(config: Any, trust_remote_code: bool, whole: bool = False) -> Any:
    """On the meta device: its layers, names and shapes."""
    with torch.device("meta"):
        return build(config, torch.float32, trust_remote_code, whole)


def load_mapped(
    folder: Path,
    config: Any,
    dtype: torch.dtype,
    trust_remote_code: bool,
    towers: bool = True,
    head: bool = True,
    media: Collection[str] = (),
) -> Any:
    """A model whose parameters are views of its files, in their stored dtype, with buffers made for `dtype`.

    What has to be converted is deferred. So each rank can cast, quantise and shard one block at a time, and ranks on
    a node share one page cache. Without `towers`, only those of the `media` are loaded.
    """
    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):  # adapters start from the seed
        model = build(config, dtype, trust_remote_code, whole=bool(media))
    found = for_model(dequantised(mapped_tensors(folder), config, dtype), model)
    missing = model.state_dict().keys() - found.keys()
    for name, stored in found.items():
        _fill(model, name, stored, folder)
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    if not head and (weight := model.get_output_embeddings().weight).is_meta:  # a classifier's files have none
        missing -= {name for name, each in model.named_parameters() if each is weight}
        model.get_output_embeddings().weight = torch.nn.Parameter(torch.zeros(1, dtype=dtype).expand(weight.shape))
    if not towers:
        drop_towers(model, kept=media)
    optional, needed = optional_weight_patterns(model), model.state_dict()
    missing = {
        name
        for name in missing & needed.keys()
        if needed[name].is_meta or not any(re.search(each, name) for each in optional)
    }
    if missing:
        raise Refusal(f"{folder} has no weights for {', '.join(sorted(missing)[:3])}, which would start out random.")

    in_blocks = {parameter for block in find_blocks(model).values() for parameter in block.parameters()}
    materialise(set(model.parameters()) - in_blocks)  # embeddings are read before they are placed
    with suppress(OSError):  # without the file, the config's own settings hold
        model.generation_config = GenerationConfig.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


def _fill(model: Any, name: str, stored: Stored, folder: Path) -> None:
    owner, _, leaf = name.rpartition(".")
    place = getattr(module := model.get_submodule(owner), leaf)
    if place.shape != stored.shape:
        raise Refusal(f"{folder} has {name} as {list(stored.shape)}, and its config.json makes it {list(place.shape)}.")
    if place.is_floating_point() and stored.dtype.itemsize == 1:
        raise Refusal(
            f"{folder} has {name} as {stored.dtype}, and its config.json does not say how that was quantised.",
            "Give the model that it was made from.",
        )
    setattr(
        module,
        leaf,
        as_parameter(stored, place.requires_grad) if isinstance(place, torch.nn.Parameter) else value_of(stored),
    )
