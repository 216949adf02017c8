"""peft's private names. `pyproject.toml` caps its version for them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def activate(layers: Iterable[Any], adapter: str) -> None:
    """`set_adapter` also flips `requires_grad`, which sharded wrappers read in mid-step. It can go when that stops."""
    for layer in layers:
        layer._active_adapter = [adapter]


class _ScaledWhileNarrow:
    """Plain LoRA as one of peft's variants. Scaling r columns saves a pass over the layer's output, each way."""

    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        narrow = module.lora_A[active_adapter](module.lora_dropout[active_adapter](x))
        update: Tensor = module.lora_B[active_adapter](narrow * module.scaling[active_adapter])
        return result + update

    @staticmethod
    def merge_safe(module: Any, active_adapter: str, orig_weight: Tensor) -> Tensor:
        update: Tensor = module.get_delta_weight(active_adapter)
        return orig_weight + update.to(orig_weight.dtype)


def use_lean_forward(layer: Any, adapters: Iterable[str]) -> None:
    """Spares a LoRA layer two copies of its activations. It can go when peft's own forward pass makes neither."""
    layer.cast_input_dtype_enabled = False  # autocast does it, without an fp32 copy of each input
    for name in adapters:
        layer.lora_variant.setdefault(name, _ScaledWhileNarrow)
