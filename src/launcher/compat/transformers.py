"""transformers' private names, and those in modules that it does not document."""

from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType
from typing import Any

from torch import Tensor

# Its rules for renaming and fusing a checkpoint's tensors, which the launcher applies a block at a time. They can go
# when `from_pretrained` and `save_pretrained` can convert one block without the others.
from transformers.conversion_mapping import get_model_conversion_mapping as get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter as WeightConverter
from transformers.core_model_loading import WeightRenaming as WeightRenaming
from transformers.core_model_loading import dot_natural_key as dot_natural_key
from transformers.core_model_loading import rename_source_key as rename_source_key
from transformers.core_model_loading import revert_weight_conversion as revert_weight_conversion

# The registry of functions that run fused experts. It can go when it is exported, as `AttentionInterface` is.
from transformers.integrations.moe import ExpertsInterface as ExpertsInterface


def unpack_mxfp4(blocks: Tensor, scales: Tensor, **options: Any) -> Tensor:
    """Dequantises one tensor. It can go with the conversion rules above."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    values: Tensor = convert_moe_packed_tensors(blocks, scales, **options)
    return values


def set_attention(config: Any, name: str) -> None:
    """`set_attn_implementation` only warns where a model does not seem to follow the interface; the probe decides."""
    config._attn_implementation = name


def set_experts_implementation(experts: Any, name: str) -> None:
    """The public setter is the whole model's, and likewise goes by its source text."""
    experts.config._experts_implementation = name


def experts_implementation(experts: Any) -> str:
    return str(experts.config._experts_implementation)


# A function in `ExpertsInterface` must call these, as transformers' own do. They can go when they are public.
def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    gated: Tensor = experts._apply_gate(gate_and_up)
    return gated


def set_gate(experts: Any, gate: Callable[[Tensor], Tensor]) -> None:
    experts._apply_gate = gate


def apply_post_expert_norm(experts: Any, outputs: Tensor, owners: Tensor) -> Tensor:
    normed: Tensor = experts._apply_post_expert_norm(outputs, owners)
    return normed


# `from_pretrained` heeds these two lists of patterns. They can go with the conversion rules.
def fp32_patterns(model: Any) -> Iterable[str]:
    """The weights that stay in fp32 whatever the precision."""
    return model._keep_in_fp32_modules_strict or ()


def optional_weight_patterns(model: Any) -> Iterable[str]:
    """The weights that a checkpoint may lack."""
    return model._keys_to_ignore_on_load_missing or ()


def foretold_image_tokens(processor: Any, size: Sequence[int]) -> tuple[int, str] | None:
    """An image's tokens and its grid of patches, from its width and height alone. None if the processor cannot tell.

    Servers plan with this method. It can go when it is public.
    """
    count = getattr(processor, "_get_num_multimodal_tokens", None)
    grid = getattr(processor.image_processor, "get_number_of_image_patches", None)
    if count is None:
        return None
    width, height = size
    tokens = count(image_sizes=[(height, width)])["num_image_tokens"][0]
    return int(tokens), str(grid(height, width, {}) if grid else "")


def with_global(function: Any, name: str, value: Callable[..., Any]) -> FunctionType | None:
    """A copy of a method, and of its decorators, that finds `value` under a global `name`. Its module is not changed.

    Attention layers call their rotary function by a global name. This can go when they take it from a registry.
    None if a decorator does not keep the function in its closure.
    """
    if not isinstance(function, FunctionType):
        return None
    names, cells = function.__globals__, function.__closure__
    if (inner := vars(function).get("__wrapped__")) is None:
        names = names | {name: value}
    else:
        inner_copy = with_global(inner, name, value)
        if inner_copy is None or not cells or CellType(inner) not in cells:
            return None
        cells = tuple(CellType(inner_copy) if cell == CellType(inner) else cell for cell in cells)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
