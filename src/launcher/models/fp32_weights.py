"""Weights that a model wants in fp32 whatever the precision, such as a router's. In bf16, tokens would go elsewhere."""

import re
from typing import Any

from torch import nn

from launcher.compat.transformers import fp32_patterns
from launcher.models.loading.deferred import materialise
from launcher.models.quantize import is_linear


def exact_names(model: Any) -> set[str]:
    patterns = [each.replace("*", ".*") for each in fp32_patterns(model)]
    return {name for name, _ in model.named_parameters() if any(re.search(each, name) for each in patterns)}


def hold_frozen_ones_in_fp32(model: Any) -> None:
    """They become buffers, which no strategy casts or shards. Matrices that are quantised or large stay as they are."""
    for name in sorted(exact_names(model)):
        path, _, leaf = name.rpartition(".")
        owner, parameter = model.get_submodule(path), model.get_parameter(name)
        if (
            not parameter.requires_grad
            and not is_linear(owner)
            and not isinstance(owner, nn.Embedding)
            and parameter.ndim < 3
        ):
            materialise([parameter])
            delattr(owner, leaf)
            owner.register_buffer(leaf, parameter.detach().float(), persistent=False)
