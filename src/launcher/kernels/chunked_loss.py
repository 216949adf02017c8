"""The output head and the loss in one, a chunk of target tokens at a time, so that the full logits never exist.

A summed loss takes each chunk's gradient while its logits are at hand, and costs nothing extra. A loss that weighs each
token learns the weights only in the backward pass, and pays for one more product with the head's matrix there.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.compat.torch import FakeTensor
from launcher.models.work import standing_for

_CHUNK_LOGITS = 2**25  # 128 MiB in fp32
_FEWEST_ROWS = 256  # below this, reading the weight takes longer than multiplying by it
_FUSED_CHUNKS = 2  # as many fit in the same memory with no fp32 copies
_NO_GRADIENTS = (False, False, False)  # of the hidden states, the weight and the bias
ChunkLosses = tuple[Tensor, Tensor | None, Tensor | None]
"""Each row's cross-entropy and KL, and the loss's gradient in each logit."""


@dataclass(frozen=True)
class Projection:
    """A model's hidden states at the target positions, and how they become logits."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float
    cap: float | None

    @property
    def rows_a_chunk(self) -> int:
        return max(_FEWEST_ROWS, _CHUNK_LOGITS // len(self.weight))

    def logits(self, rows: slice) -> Tensor:
        """Before the scale and the soft cap."""
        return functional.linear(self.hidden[rows], self.weight, self.bias)

    def log_probabilities(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        """Also the derivative of the soft cap, where there is one."""
        logits = self.logits(rows).float()
        if self.scale != 1:
            logits.mul_(self.scale)
        derivative = None
        if self.cap:
            derivative = logits.div_(self.cap).tanh_().square().neg_().add_(1)
            logits.mul_(self.cap)
        return logits.log_softmax(dim=-1), derivative

    def at(self, temperature: float) -> "Projection":
        """With its final logits divided by a temperature."""
        return replace(self, scale=self.scale / temperature, cap=self.cap and self.cap / temperature)

    def detached(self, dtype: torch.dtype) -> "Projection":
        hidden, weight = self.hidden.detach().to(dtype), self.weight.detach().to(dtype)
        return Projection(
            hidden, weight, None if self.bias is None else self.bias.detach().to(dtype), self.scale, self.cap
        )


@dataclass(frozen=True)
class ChunkedLoss:
    """Cross-entropy plus `beta` times the KL divergence from the reference, worked out by chunks of targets."""

    policy: Projection
    targets: Tensor
    reference: Projection | None
    beta: float
    dtype: torch.dtype
    fusion: Any = None

    def run(self, wanted: tuple[bool, ...], token_weights: Tensor | None) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """Each token's cross-entropy and KL, and the wanted gradients of Σ weight · (cross-entropy + beta · KL)."""
        policy = self.policy.detached(self.dtype)
        reference = self.reference and self.reference.detached(self.dtype)
        detached = replace(self, policy=policy, reference=reference)
        is_fused = self.fusion and self.fusion.on
        inputs = (policy.hidden, policy.weight, policy.bias)
        grads = [
            torch.zeros_like(each) if want and each is not None else None
            for each, want in zip(inputs, wanted, strict=True)
        ]
        cross_entropies, divergences = (torch.zeros_like(self.targets, dtype=torch.float32) for _ in range(2))
        step = policy.rows_a_chunk * (_FUSED_CHUNKS if is_fused else 1)
        starts = range(0, len(self.targets), step)
        chunk = self.fusion.chunk if is_fused else type(self).chunk
        if isinstance(self.targets, FakeTensor):  # the planner's. Every chunk takes the memory that the first does
            starts = starts[:1]
        with (
            torch.autocast(self.targets.device.type, enabled=False),
            standing_for(max(len(self.targets) / step, 1), "head"),
        ):
            for start in starts:
                rows = slice(start, start + step)
                weights = None if token_weights is None else token_weights[rows]
                cross_entropies[rows], divergence, grad_logits = chunk(detached, rows, weights, any(wanted))
                if divergence is not None:
                    divergences[rows] = divergence
                if grad_logits is not None:
                    _accumulate(grads, grad_logits, policy, rows)
                del grad_logits
        return cross_entropies, divergences, grads

    def sums(self) -> tuple[Tensor, Tensor]:
        """The loss and the KL, with no gradients."""
        cross_entropies, divergences, _ = self.run(_NO_GRADIENTS, None)
        return cross_entropies.sum() + self.beta * divergences.sum(), divergences.sum()

    def hits(self) -> Tensor:
        """How many targets are the likeliest token."""
        policy, step = self.policy.detached(self.dtype), self.policy.rows_a_chunk
        chunks = (slice(start, start + step) for start in range(0, len(self.targets), step))
        counts = ((policy.logits(rows).argmax(dim=1) == self.targets[rows]).sum() for rows in chunks)
        return sum(counts, self.targets.new_zeros(())).float()

    def chunk(self, rows: slice, weights: Tensor | None, backward: bool) -> ChunkLosses:
        policy, reference, targets = self.policy, self.reference, self.targets[rows, None]
        logprobs, cap_derivative = policy.log_probabilities(rows)
        cross_entropies, divergences = -logprobs.gather(1, targets)[:, 0], None
        # For logits z, p = softmax(z) and the reference's q, let r = log p - log q, so that KL = Σ p·r.
        # Since ∂p_i/∂z_j = p_i·(δ_ij - p_j) and Σ p_i·∂(log p_i)/∂z_j = 0, ∂KL/∂z_j = p_j·(r_j - KL).
        # The cross-entropy's gradient is p_j - [j is the target]. Together:
        #     p_j·(1 + beta·(r_j - KL)) - [j is the target]
        if reference:
            log_ratios = reference.log_probabilities(rows)[0].neg_().add_(logprobs)
            grad_logits = logprobs.exp_()
            divergences = (grad_logits * log_ratios).sum(dim=1)
            grad_logits.mul_(log_ratios.sub_(divergences[:, None]).mul_(self.beta).add_(1))
        elif backward:
            grad_logits = logprobs.exp_()
        if not backward:
            return cross_entropies, divergences, None
        grad_logits.scatter_add_(1, targets, torch.full_like(targets, -1, dtype=grad_logits.dtype))
        if cap_derivative is not None:
            grad_logits.mul_(cap_derivative)
        if policy.scale != 1:
            grad_logits.mul_(policy.scale)
        if weights is not None:
            grad_logits.mul_(weights[:, None])
        return cross_entropies, divergences, grad_logits.to(self.dtype)


def _accumulate(grads: list[Tensor | None], grad_logits: Tensor, policy: Projection, rows: slice) -> None:
    hidden, weight, bias = grads
    if hidden is not None:
        torch.mm(grad_logits, policy.weight, out=hidden[rows])
    if weight is not None:
        weight.addmm_(grad_logits.T, policy.hidden[rows])
    if bias is not None:
        bias += grad_logits.sum(dim=0)


class _SummedLoss(torch.autograd.Function):
    """A sum's gradient is known up to one factor, so it is taken while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: ChunkedLoss
    ) -> tuple[Tensor, Tensor]:
        cross_entropies, divergences, ctx.grads = loss.run(ctx.needs_input_grad[:3], None)
        ctx.dtypes = (hidden.dtype, weight.dtype, weight.dtype)
        divergence = divergences.sum()
        ctx.mark_non_differentiable(divergence)
        return cross_entropies.sum() + loss.beta * divergence, divergence

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        scaled = [
            grad if grad is None else grad.to(dtype).mul_(factors[0])
            for grad, dtype in zip(grads, ctx.dtypes, strict=True)
        ]
        return (*scaled, None)


class _ScaledSummedLoss(torch.autograd.Function):
    """For a trained head in fp16, where the weight's gradient, a sum over tokens, overflows unless it is scaled first.

    The factor, which holds the loss scale, is known only in the backward pass, so the logits are made again there.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: ChunkedLoss
    ) -> tuple[Tensor, Tensor]:
        ctx.loss = loss
        total, divergence = loss.sums()
        ctx.mark_non_differentiable(divergence)
        return total, divergence

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        return _TokenLosses.backward(ctx, factors[0].expand(len(ctx.loss.targets)))


class _TokenLosses(torch.autograd.Function):
    """Each token's loss, and with no gradient the value that `chunk` gives beside it.

    Each token's weight is known only in the backward pass, so the logits are made again there.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: ChunkedLoss
    ) -> tuple[Tensor, Tensor]:
        ctx.loss = loss
        losses, beside, _ = loss.run(_NO_GRADIENTS, None)
        ctx.mark_non_differentiable(beside)
        return losses, beside

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor | None, ...]:
        loss, ctx.loss = ctx.loss, None
        return (*loss.run(ctx.needs_input_grad[:3], weights[0])[2], None)


def logit_transform(config: Any) -> tuple[float, float | None]:
    """The scale and soft cap that a model applies after its head. The probe checks that there is nothing else."""
    text = config.get_text_config()
    scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
    return scale, getattr(text, "final_logit_softcapping", None)


class ChunkedHead(nn.Module):
    """Owns the heads' weights and is called once a pass, so that sharded strategies gather them equally often."""

    def __init__(self, policy: Any, reference: Any | None) -> None:
        super().__init__()
        reference = policy if reference is None else reference
        self.weight, self.bias = policy.get_output_embeddings().weight, policy.get_output_embeddings().bias
        self.reference_weight = reference.get_output_embeddings().weight
        self.reference_bias = reference.get_output_embeddings().bias
        self.transform, self.reference_transform = logit_transform(policy.config), logit_transform(reference.config)
        self.fusion: Any = None

    def forward(
        self,
        hidden: Tensor,
        reference_hidden: Tensor | None,
        targets: Tensor,
        beta: float = 0.0,
        per_token: bool = False,
        temperature: float = 1.0,
        kind: Callable[..., ChunkedLoss] | None = None,
    ) -> tuple[Any, ...]:
        """The summed loss and KL, and in an evaluation the hits; or each token's cross-entropy under both models.

        With `kind`, a subclass of `ChunkedLoss`, the two values that its `chunk` gives for each token.
        """
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        policy = Projection(hidden, self.weight, self.bias, *self.transform).at(temperature)
        reference = None
        if reference_hidden is not None:
            reference = Projection(
                reference_hidden, self.reference_weight, self.reference_bias, *self.reference_transform
            ).at(temperature)
        if kind:
            return tuple(
                _TokenLosses.apply(hidden, self.weight, self.bias, kind(policy, targets, reference, 0.0, dtype))
            )
        if per_token:
            reference_losses = None
            if reference:
                of_reference = ChunkedLoss(reference, targets, None, 0.0, dtype, self.fusion)
                reference_losses = of_reference.run(_NO_GRADIENTS, None)[0]
            loss = ChunkedLoss(policy, targets, None, 0.0, dtype, self.fusion)
            return _TokenLosses.apply(hidden, self.weight, self.bias, loss)[0], reference_losses
        loss = ChunkedLoss(policy, targets, reference, beta, dtype, self.fusion)
        if not torch.is_grad_enabled():
            return *loss.sums(), loss.hits()
        may_overflow = dtype == torch.float16 and self.weight.requires_grad
        return (_ScaledSummedLoss if may_overflow else _SummedLoss).apply(hidden, self.weight, self.bias, loss)
