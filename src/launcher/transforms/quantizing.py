"""`method=qlora` and `lora_int8`."""

from torch import nn

from launcher.models.quantize import quantize_block
from launcher.transforms.base import Transform


class Quantizing(Transform):
    """Replaces each block's frozen matrices by quantised layers, so that the model is never whole in 16 bits."""

    def convert(self, block: nn.Module) -> None:
        settings = self.settings
        if settings.quantized:
            quantize_block(block, settings.quantized, settings.dtype, settings.device, settings.packs_bytes)
