"""From a chunk's logits to its cross-entropy, KL and gradient, with no copy of them in fp32."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.compat.torch import FakeTensor
from launcher.kernels.chunked_loss import ChunkedLoss, ChunkLosses, Projection
from launcher.kernels.fused.base import TRIAL_TOKENS, Fusion, Trial, compiled
from launcher.models.work import stand_in

Transform = tuple[float, float | None]


def _log_probabilities(logits: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor | float]:
    """The log-probabilities, and the derivative of the scale and soft cap."""
    scaled = logits.float() * scale
    if not cap:
        return scaled.log_softmax(-1), scale
    squashed = torch.tanh(scaled / cap)
    return (squashed * cap).log_softmax(-1), (1 - squashed.square()) * scale


def _losses(
    logits: Tensor,
    reference: Tensor | None,
    targets: Tensor,
    weights: Tensor | None,
    transforms: tuple[Transform, ...],
    beta: float,
    backward: bool,
) -> ChunkLosses:
    """`chunked_loss.py` derives the gradient."""
    logprobs, derivative = _log_probabilities(logits, *transforms[0])
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    cross_entropies, grad_logits, divergences = -torch.where(is_target, logprobs, 0).sum(1), logprobs.exp(), None
    if reference is not None:
        log_ratios = logprobs - _log_probabilities(reference, *transforms[1])[0]
        divergences = (grad_logits * log_ratios).sum(1)
        grad_logits = grad_logits * (1 + beta * (log_ratios - divergences[:, None]))
    if not backward:
        return cross_entropies, divergences, None
    grad_logits = (grad_logits - is_target.float()) * derivative
    return (
        cross_entropies,
        divergences,
        (grad_logits if weights is None else grad_logits * weights[:, None]).to(logits.dtype),
    )


class Loss(Fusion):
    """Stands in for `ChunkedLoss.chunk`."""

    name = "loss"

    def attach(self, model: Any) -> bool:
        if (head := model.chunked_head) is None:
            return False
        head.fusion, self.transforms, self.words = self, (head.transform, head.reference_transform), len(head.weight)
        return True

    def chunk(self, loss: ChunkedLoss, rows: slice, weights: Tensor | None, backward: bool) -> ChunkLosses:
        sides = [loss.policy, loss.reference] if loss.reference else [loss.policy]
        logits = [side.logits(rows) for side in sides]
        if isinstance(logits[0], FakeTensor):
            sums = stand_in(logits, logits[0].shape[:1], torch.float32)
            return sums, sums, stand_in(logits, logits[0].shape, logits[0].dtype) if backward else None
        transforms, reference = tuple((side.scale, side.cap) for side in sides), logits[1] if loss.reference else None
        found: ChunkLosses = compiled(
            _losses, logits[0], reference, loss.targets[rows], weights, transforms, loss.beta, backward
        )
        return found

    def _trial(self, loss: ChunkedLoss, weights: Tensor | None) -> list[Tensor]:
        cross_entropies, divergences, grads = loss.run((True, False, False), weights)
        return [cross_entropies, divergences, *(grad for grad in grads if grad is not None)]

    def trials(self, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
        tokens, draw = TRIAL_TOKENS[device.type] // 8, partial(torch.randn, device=device, dtype=dtype)
        policy, reference = (
            Projection(draw(tokens, 16), draw(self.words, 16), None, *each) for each in self.transforms
        )
        targets = torch.randint(self.words, [tokens], device=device)
        yield partial(self._trial, ChunkedLoss(policy, targets, None, 0.0, dtype, self), None)
        yield partial(self._trial, ChunkedLoss(policy, targets, reference, 0.5, dtype, self), draw(tokens).float())
