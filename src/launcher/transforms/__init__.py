"""What is done to a built model before it trains, in one order for the workers and for the planner's trace.

A task builds its model with what decides the result: its adapters, its head, and the layers that keep packed sequences
apart. The transforms then wrap that from the inside out, so each runs around those that are listed before it.
"""

from torch import nn

from launcher.transforms.base import Settings, Transform
from launcher.transforms.checkpointing import Checkpointing
from launcher.transforms.fp8 import Fp8
from launcher.transforms.fusing import Compiling, Fusing, Liger
from launcher.transforms.quantizing import Quantizing
from launcher.transforms.tiling import Tiling

TRANSFORMS: tuple[type[Transform], ...] = (
    Quantizing,  # it replaces layers as they load, so the others look a layer up only when they call it
    Fp8,  # around each layer as it then is
    Liger,
    Fusing,
    Tiling,  # around a fused MLP, which then runs once for each tile
    Compiling,
    Checkpointing,  # last, so that the pass that is run again is the compiled one
)


class Transforms:
    """All of them for one model: call `apply`, and hand `convert` to the `Placement`."""

    def __init__(self, settings: Settings) -> None:
        self.transforms = [kind(settings) for kind in TRANSFORMS]

    def apply(self, model: nn.Module) -> None:
        for transform in self.transforms:
            transform.apply(model)

    def convert(self, block: nn.Module) -> None:
        for transform in self.transforms:
            transform.convert(block)
