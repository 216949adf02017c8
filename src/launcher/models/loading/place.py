"""Putting a model on its device one block at a time, each sharded before the next is read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat

import torch
from torch import nn

from launcher.models.loading.deferred import materialise, sources_of
from launcher.models.loading.read_ahead import reading_ahead

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "bf16_pure": torch.bfloat16, "fp16": torch.float16}


def _reading(model: nn.Module, blocks: list[nn.Module], from_files: bool) -> Iterator[None]:
    """Yields when each block, and lastly the rest, is in the page cache."""
    if not from_files:
        return repeat(None, len(blocks) + 1)
    units: list[list[torch.Tensor]] = [
        [source for parameter in block.parameters() for source in sources_of(parameter)] for block in blocks
    ]
    in_blocks = {id(parameter) for block in blocks for parameter in block.parameters()}
    return reading_ahead([*units, [each for each in model.parameters() if id(each) not in in_blocks]])


@dataclass(frozen=True)
class Placement:
    """Where a model's weights go, and in which dtypes. `apply` moves them there."""

    device: torch.device
    frozen_dtype: torch.dtype
    trained_dtype: torch.dtype
    convert: Callable[[nn.Module], None] | None = None
    """Gets each block first, as quantising must."""
    from_files: bool = True
    """False for the planner's fake tensors, which have no address."""

    def apply(
        self, model: nn.Module, blocks: list[nn.Module], then: Callable[[nn.Module, list[nn.Parameter]], None]
    ) -> None:
        """Place each block and lastly the rest, calling `then` with each unit and the parameters that it owns."""
        placed: set[nn.Module] = set()
        for unit, _ in zip((*blocks, model), _reading(model, blocks, self.from_files), strict=True):
            if self.convert and unit is not model:
                self.convert(unit)
            modules = [module for module in unit.modules() if module not in placed]
            placed.update(modules)
            owned = {id(parameter): parameter for module in modules for parameter in module.parameters(recurse=False)}
            for parameter in owned.values():
                materialise([parameter])
                dtype = self.trained_dtype if parameter.requires_grad else self.frozen_dtype
                # Always a copy, which lets go of the mapped file.
                moved = parameter.data.to(self.device)
                parameter.data = moved.to(
                    dtype if moved.is_floating_point() else moved.dtype,
                    copy=self.device.type == "cpu",
                    memory_format=torch.contiguous_format,
                )
            for module in modules:
                for name, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, name, buffer.to(self.device, copy=True))
            then(unit, list(owned.values()))
