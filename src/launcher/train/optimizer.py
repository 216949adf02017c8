"""Driving a torch optimizer: its groups, its rate and its state."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.optimizers.base import EXACT_STATE
from launcher.spec.schema import Train

_LR_RATIO = "lr_ratio"


class TrainedTensor(NamedTuple):
    """What the optimizer is given, with what decides its parameter group."""

    tensor: Tensor
    """A parameter, or this rank's shard of it."""
    dimensions: int
    """Of the whole parameter. Only matrices decay."""
    is_embedding: bool = False
    lr_ratio: float = 1.0


def make_optimizer(train: Train, tensors: list[TrainedTensor]) -> torch.optim.Optimizer:
    keeps_embeddings_exact = bool(train.chosen_optimizer.opaque_format) and train.exact_embedding_state
    groups: dict[tuple[float, bool, float], list[Tensor]] = {}
    for tensor, dimensions, is_embedding, lr_ratio in tensors:
        kind = train.weight_decay if dimensions > 1 else 0.0, is_embedding and keeps_embeddings_exact, lr_ratio
        groups.setdefault(kind, []).append(tensor)
    settings: list[dict[str, Any]] = [
        {"params": members, "weight_decay": decay, "eps": train.epsilon, _LR_RATIO: lr_ratio, EXACT_STATE: is_exact}
        for (decay, is_exact, lr_ratio), members in groups.items()
    ]
    optimizer: torch.optim.Optimizer = train.chosen_optimizer.build(settings, train.betas)
    return optimizer


def give_moments(optimizer: torch.optim.Optimizer, tensor: Tensor, moments: dict[str, Tensor]) -> None:
    """The state for one tensor, ahead of the step that would make it."""
    optimizer.state[tensor] = {"step": torch.zeros((), dtype=torch.float32, device=tensor.device), **moments}


def clear_moments(optimizer: torch.optim.Optimizer, names: tuple[str, ...]) -> None:
    for state in optimizer.state.values():
        for name in state.keys() & names:
            state[name].zero_()


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group[_LR_RATIO]


def set_update_count(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        state["step"] = state["step"].fill_(updates) if isinstance(state["step"], Tensor) else updates


def opaque_state(optimizer: torch.optim.Optimizer, train: Train, shard: int) -> dict[str, Tensor]:
    """State that is saved by position, if this optimizer's is. It means something only over the same shards."""
    if not (name := train.chosen_optimizer.opaque_format):
        return {}
    return {
        f"{name.replace('-', '')}.{shard}.{index}.{key}": value
        for index, state in enumerate(optimizer.state.values())
        for key, value in state.items()
        if isinstance(value, Tensor) and not key.startswith(("qmap", "step"))
    }
