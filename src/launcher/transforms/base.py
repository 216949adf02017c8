"""What a transform is, and what it is told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from launcher.models.quantize import QuantizedLinear


@dataclass(frozen=True)
class Settings:
    """What the plan has chosen for one model. The defaults change nothing."""

    device: torch.device
    dtype: torch.dtype
    """Of the frozen weights, and of the arithmetic."""
    quantized: type[QuantizedLinear] | None = None
    quantized_apart: Mapping[str, type[QuantizedLinear] | None] = field(default_factory=dict)
    """The model's parts that are held otherwise, such as a teacher, by their names."""
    packs_bytes: bool = False
    """Whether quantised weights are held as bytes, rather than viewed as floats."""
    fp8: bool = False
    liger: bool = False
    fused: Sequence[str] = ()
    tiled: Sequence[nn.Module] = ()
    compile: bool = False
    checkpointed_blocks: int = 0
    offloaded_blocks: int = 0
    """Of the checkpointed ones, how many keep their input in host RAM."""


class Transform:
    """One change to how a built model runs. Override either method, and list the class in `TRANSFORMS`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def apply(self, model: nn.Module) -> None:
        """On the whole model, while its weights are still in their files."""

    def convert(self, block: nn.Module) -> None:
        """On each block as its weights are read, before they are cast and sharded."""
