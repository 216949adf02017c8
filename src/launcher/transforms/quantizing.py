"""`method=qlora` and `lora_int8`."""

from torch import nn

from launcher.models.quantize import quantize_block
from launcher.transforms.base import Transform


class Quantizing(Transform):
    """Replaces each block's frozen matrices by quantised layers, so that the model is never whole in 16 bits."""

    def apply(self, model: nn.Module) -> None:
        apart = self.settings.quantized_apart.items()
        self.formats = {module: kind for name, kind in apart for module in model.get_submodule(name).modules()}

    def convert(self, block: nn.Module) -> None:
        settings = self.settings
        if kind := self.formats.get(block, settings.quantized):
            quantize_block(block, kind, settings.dtype, settings.device, settings.packs_bytes)
