"""AdamW in its three forms."""

from typing import Any

import torch
from torch import Tensor

from launcher.spec.schema import Train

MOMENTS = ("exp_avg", "exp_avg_sq")


def make_optimizer(train: Train, tensors: list[tuple[Tensor, int]]) -> torch.optim.Optimizer:
    """Each tensor comes with its whole parameter's number of dimensions: only matrices decay."""
    groups: dict[float, list[Tensor]] = {}
    for tensor, dimensions in tensors:
        groups.setdefault(train.weight_decay if dimensions > 1 else 0.0, []).append(tensor)
    settings: list[dict[str, Any]] = [{"params": members, "weight_decay": decay} for decay, members in groups.items()]
    if train.optimizer == "adamw":
        return torch.optim.AdamW(settings, lr=0.0, betas=train.betas, fused=True)
    from bitsandbytes.optim import AdamW8bit, PagedAdamW8bit

    pages = train.optimizer == "paged_adamw_8bit" and tensors[0][0].is_cuda
    optimizer: torch.optim.Optimizer = (PagedAdamW8bit if pages else AdamW8bit)(settings, lr=0.0, betas=train.betas)
    return optimizer


def give_moments(optimizer: torch.optim.Optimizer, tensor: Tensor, moments: dict[str, Tensor]) -> None:
    """AdamW's state for one tensor, ahead of the step that would make it."""
    optimizer.state[tensor] = {"step": torch.zeros((), dtype=torch.float32, device=tensor.device), **moments}


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def set_update_count(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        state["step"] = state["step"].fill_(updates) if isinstance(state["step"], Tensor) else updates


def quantized_state(optimizer: torch.optim.Optimizer, prefix: str) -> dict[str, Tensor]:
    """8-bit state by position. It means something only to an optimizer over the same shards."""
    return {
        f"{prefix}.{index}.{key}": value
        for index, state in enumerate(optimizer.state.values())
        for key, value in state.items()
        if isinstance(value, Tensor) and not key.startswith(("qmap", "step"))
    }
