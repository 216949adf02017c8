"""Distillation's loss on the chunked head: the divergence between two models' whole distributions at each target."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from launcher.kernels.chunked_loss import ChunkedLoss, ChunkLosses, Projection


def divergence(student_logits: Tensor, teacher_logits: Tensor, mix: float) -> Tensor:
    """For each row. `mix` is 0 for KL(teacher ‖ student), 1 for the reverse, and between them a Jensen-Shannon's."""
    student, teacher = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)

    def kl(one: Tensor, other: Tensor) -> Tensor:
        return (one.exp() * (one - other)).sum(-1)

    if mix in (0, 1):
        return kl(student, teacher) if mix else kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(mix), student + math.log1p(-mix))
    return mix * kl(teacher, mixture) + (1 - mix) * kl(student, mixture)


@dataclass(frozen=True)
class Comparison:
    """How a student's logits are compared with its teacher's."""

    mix: float
    temperature: float
    words: int
    """The tokens that both have. Beyond them, either may have padded its vocabulary."""
    sampled_at: float
    """The temperature at which the targets' own log-probabilities are given."""

    def __call__(self, student: Tensor, teacher: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """From logits in fp32 to each row's divergence, and with no gradient its target's log-probability."""
        logprobs = (student.detach() / self.sampled_at).log_softmax(-1).gather(1, targets[:, None])[:, 0]
        student, teacher = (each[:, : self.words] / self.temperature for each in (student, teacher))
        return divergence(student, teacher, self.mix), logprobs


def _final(projection: Projection, logits: Tensor) -> Tensor:
    scaled = logits.float() * projection.scale
    return torch.tanh(scaled / projection.cap) * projection.cap if projection.cap else scaled


@dataclass(frozen=True)
class ChunkedDivergence(ChunkedLoss):
    """Each row's loss is its divergence, and the value beside it is its target's log-probability."""

    comparison: Comparison | None = None

    def chunk(self, rows: slice, weights: Tensor | None, backward: bool) -> ChunkLosses:
        assert self.reference and self.comparison
        teacher = _final(self.reference, self.reference.logits(rows))
        logits = self.policy.logits(rows).requires_grad_(backward)
        with torch.set_grad_enabled(backward):
            divergences, logprobs = self.comparison(_final(self.policy, logits), teacher, self.targets[rows])
        grad_logits = torch.autograd.grad(divergences, logits, weights)[0] if backward else None
        return divergences.detach(), logprobs, grad_logits
