"""The root module that strategies wrap: a task's model and loss in one forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.torch import tree_map_only
from launcher.errors import RunError

Loss = Callable[[Any, Any], Tensor | dict[str, Tensor]]


class ModelWithLoss(nn.Module):
    """Call it on a micro-batch to get the task's sums. The loss runs inside it, where sharded weights are gathered."""

    def __init__(self, loss: Loss, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        self.device_type, self.compute_dtype = device.type, dtype

    def forward(self, batch: Any) -> dict[str, Tensor]:
        # Without the cache, which would hold a cast of every weight until the pass ends, checkpointed or not.
        mixed = self.compute_dtype != torch.float32
        with torch.autocast(
            self.device_type, self.compute_dtype if mixed else None, enabled=mixed, cache_enabled=False
        ):
            result = self.loss(self.model, batch)
        sums = result if isinstance(result, dict) else {"loss": result}
        if not isinstance(sums.get("loss"), Tensor) or sums["loss"].ndim:
            raise RunError("Task.loss must return one number: a scalar tensor, or a dict that has one under 'loss'.")
        return {name: value if name == "loss" else value.detach() for name, value in sums.items()}


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return tree_map_only(Tensor, lambda tensor: tensor.pin_memory().to(device, non_blocking=True), batch)
