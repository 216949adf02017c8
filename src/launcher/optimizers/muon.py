"""Muon for the blocks' matrices, and AdamW for embeddings, heads, norms and biases, at one learning rate."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

from launcher.optimizers.adamw import AdamW
from launcher.optimizers.base import Matrix, Optimizer

if TYPE_CHECKING:
    from torch import Tensor

_MOMENTUM, _ITERATIONS, _QUINTIC = 0.95, 5, (3.4445, -4.7750, 2.0315)  # as in torch.optim.Muon


def orthogonalised(update: Tensor) -> Tensor:
    """Newton-Schulz: X ← a·X + (b·G + c·G²)·X with G = X·Xᵀ drives each singular value towards 1."""
    is_tall, (a, b, c) = update.shape[-2] > update.shape[-1], _QUINTIC
    x = update.mT if is_tall else update
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).reshape(-1, *x.shape[-2:])
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).reshape(update.shape)


def _step_matrices(matrices: list[Matrix], dtype: Any, optimizer: Any, *_: Any) -> None:
    """Every rank gathers each update and orthogonalises it whole, which a shard alone cannot."""
    groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
    for matrix in matrices:
        weights, is_empty = matrix.shard, not matrix.shard.numel()
        update = weights
        if not is_empty:
            gradient: Any = weights.grad
            momentum = optimizer.state[weights]["exp_avg"].lerp_(gradient, 1 - _MOMENTUM)
            update, weights.grad = gradient.lerp(momentum, _MOMENTUM), None  # Nesterov's. AdamW then passes it over
        whole = orthogonalised(matrix.gather(update.to(dtype)))
        if not is_empty:
            rate, decay = (groups[id(weights)][name] for name in ("lr", "weight_decay"))
            # This gives the update the size of AdamW's, so that AdamW's learning rates carry over.
            size = 0.2 * math.sqrt(max(whole.shape[-2:]))
            weights.mul_(1 - rate * decay).add_(whole[matrix.rows], alpha=-rate * size)


class Muon(Optimizer):
    """Orthogonalises each block matrix's update, and leaves the other weights to AdamW."""

    moments, matrix_moments = AdamW.moments, ("exp_avg",)
    can_offload = False

    def build(self, groups: list[dict[str, Any]], betas: tuple[float, float]) -> Any:
        return AdamW().build(groups, betas)

    def take_matrices(self, optimizer: Any, matrices: list[Matrix], dtype: Any) -> None:
        optimizer.register_step_pre_hook(partial(_step_matrices, matrices, dtype))
