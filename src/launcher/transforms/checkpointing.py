"""Gradient checkpointing: a block keeps only its input, and runs again in the backward pass."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from launcher.models.blocks import find_blocks, trained_blocks
from launcher.models.forward import wrap_forward
from launcher.transforms.activation_offload import Offloader
from launcher.transforms.base import Transform


class Checkpointing(Transform):
    """The first blocks that a gradient passes through are checkpointed, and the first of those offload their input."""

    def apply(self, model: nn.Module) -> None:
        count, offloaded = self.settings.checkpointed_blocks, self.settings.offloaded_blocks
        if not count:
            return
        blocks = trained_blocks(find_blocks(model))[:count]
        if offloaded:
            offloader = Offloader(self.settings.device)
            for block in blocks[:offloaded]:
                wrap_forward(block, offloader.checkpoint)
        for block in blocks[offloaded:]:
            wrap_forward(block, partial(checkpoint, use_reentrant=False))
