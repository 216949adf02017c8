"""Liger's private entry point, which transformers' Trainer calls too."""

from typing import Any


def apply_kernels(model: Any) -> bool:
    """Whether it has kernels for the model; it would only log that it has none. The loss stays ours.

    It can go when Liger has a public call for a model that is built already.
    """
    from liger_kernel.transformers import monkey_patch

    if model.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        return False
    monkey_patch._apply_liger_kernel_to_instance(model, cross_entropy=False, fused_linear_cross_entropy=False)
    return True
