"""Three ways to join a block's small kernels: Liger's, our own, and torch's compiler."""

from typing import Any

import torch
from torch import nn

from launcher.compat import liger
from launcher.errors import Refusal
from launcher.kernels import fused
from launcher.models.blocks import find_blocks
from launcher.models.forward import replace_forward
from launcher.transforms.base import Transform


class Liger(Transform):
    """`speed.liger`, for the built-in language model."""

    def apply(self, model: Any) -> None:
        if self.settings.liger and not liger.apply_kernels(model.policy):
            raise Refusal(f"Liger has no kernels for {model.policy.config.model_type}.", "Remove speed.liger.")


class Fusing(Transform):
    """`speed.fused`, for the built-in language model. Each fusion stays off until it has been proved."""

    def apply(self, model: Any) -> None:
        if self.settings.fused:
            model.fusions = fused.attach(model, self.settings.fused)


class Compiling(Transform):
    """`speed.compile`: each block is compiled once, for every length."""

    def apply(self, model: nn.Module) -> None:
        if self.settings.compile:
            for block in find_blocks(model).values():
                replace_forward(block, torch.compile(block.forward, dynamic=True))
