"""`method=qlora` and `lora_int8`."""

from collections.abc import Mapping
from types import MappingProxyType

from torch import nn

from launcher.models.quantize import QuantizedLinear, quantize_block
from launcher.models.towers import outside_towers
from launcher.transforms.base import Transform


class Quantizing(Transform):
    """Replaces each block's frozen matrices by quantised layers, so that the model is never whole in 16 bits."""

    formats: Mapping[nn.Module, type[QuantizedLinear] | None] = MappingProxyType({})
    """For the modules that are not held as the method says."""

    def apply(self, model: nn.Module) -> None:
        apart = self.settings.quantized_apart.items()
        formats = {module: kind for name, kind in apart for module in model.get_submodule(name).modules()}
        self.formats = formats | dict.fromkeys(set(model.modules()).difference(outside_towers(model)))

    def convert(self, block: nn.Module) -> None:
        settings = self.settings
        if kind := self.formats.get(block, settings.quantized):
            quantize_block(block, kind, settings.dtype, settings.device, settings.packs_bytes)
