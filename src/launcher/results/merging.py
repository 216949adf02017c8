"""Putting a checkpoint back into a whole model in RAM, and merging its adapters."""

from pathlib import Path

from torch import nn

from launcher.errors import RunError
from launcher.models.loading.place import DTYPES
from launcher.models.quantize import FORMATS, as_quantized, quantized_weights
from launcher.results.weights import SavedTensors, persistent_buffers


def fill_from(checkpoint: Path, model: nn.Module, method: str, precision: str) -> None:
    """The frozen weights are then rounded as training held them."""
    saved = SavedTensors(checkpoint)
    for name in saved.names("weights."):
        model.get_parameter(name).data = saved.tensor(f"weights.{name}")
    saved.fill(persistent_buffers(model))
    for name, transposed in quantized_weights(model, with_experts=False).items() if method in FORMATS else ():
        weight = model.get_parameter(name)
        weight.data = as_quantized(weight.data.to(DTYPES[precision]), method, transposed)


def merge_adapters(model: nn.Module) -> None:
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "lora_A"):
            layer.float().merge(safe_merge=True)
            model.set_submodule(name, layer.get_base_layer())


def not_handed_over(fault: str) -> RunError:
    return RunError(
        f"the result is not handed over. Loaded as its card says, {fault}.",
        "The checkpoint is unharmed. `launch export --unproved` writes it without this check.",
    )
