"""A causal language model with its reference, as objectives see it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.compat.transformers import set_attention
from launcher.data.batch import Batch
from launcher.kernels.attention import PACKED, Segments, head_sizes, varlen_fault
from launcher.kernels.chunked_loss import ChunkedHead
from launcher.kernels.divergence import ChunkedDivergence, Comparison
from launcher.kernels.mixers import MixerBatches, find_mixers
from launcher.kernels.rotary import WholePackRotary
from launcher.models import experts
from launcher.models.classifiers import SCORE
from launcher.objectives import Objective
from launcher.parallel.context import ContextGroup

EXPERT_LOADS = "expert_loads"


class TokenLosses(NamedTuple):
    """Each target's cross-entropy, which is minus its log-probability. Both have the shape (targets,)."""

    policy: Tensor
    reference: Tensor | None
    """With no gradient, where it was asked for."""


class Divergences(NamedTuple):
    """Both have the shape (targets,)."""

    divergences: Tensor
    """Between the policy's and the frozen model's distributions over the vocabulary."""
    logprobs: Tensor
    """The policy's for each target, with no gradient."""


def _real_tokens(batch: Batch) -> Tensor:
    """False for padding."""
    if "attention_mask" in batch["inputs"]:
        return batch["inputs"]["attention_mask"]
    ids = batch["inputs"]["input_ids"]
    count = batch["context_slice"]["real_tokens"] if "context_slice" in batch else ids.numel()
    return torch.arange(ids.numel(), device=ids.device) < count


class LanguageModel(nn.Module):
    """The policy, which is the model that trains, with any frozen reference.

    An objective calls `next_token_loss`, `token_losses`, `sequence_log_ratios`, `divergences` or `scores`. Each gives
    values for the whole micro-batch, whether that is packed or padded, and however ranks share its sequences.
    """

    def __init__(
        self, policy: Any, reference: Any | None, packed: bool, chunked: bool, router_loss: bool = False
    ) -> None:
        """Without a `reference`, the policy under its starting adapter serves as one."""
        super().__init__()
        self.policy, self.reference = policy, reference
        self.chunked_head = ChunkedHead(policy, reference) if chunked else None
        self.packed, self.router_loss = packed, router_loss
        self.flash_sizes: list[int] = []
        self.repeated_length: int | None = None
        """Set where cuDNN's attention is the fastest for sequences of that length."""
        self.fusions: dict[str, Any] = {}
        self.fused_attention: Any = None
        self.context: ContextGroup | None = None
        """Set where batches are split over ranks. The losses returned here are still those of the whole batch."""
        self.adapted: list[Any] = []
        """The policy's LoRA layers."""
        self.towers: set[nn.Module] = set()
        """The modules of any image and audio towers that are loaded."""
        self.experts = list(filter(experts.is_taken_over, experts.fused_experts(policy).values()))
        self.common_words: int | None = None
        """The rows of the output head that the reference has too, before it was resized."""
        self.router_balance: Tensor | None = None

        models = [model for model in (policy, reference) if model]
        self.rotary = WholePackRotary(models if packed else [])
        mixers = [mixer for model in models for mixer in find_mixers(model)] if packed else []
        self.mixer_batches = MixerBatches(mixers) if mixers else None
        for text in (model.config.get_text_config() for model in models):
            if packed:
                set_attention(text, PACKED)
            elif getattr(text, "attn_logit_softcapping", None):
                set_attention(text, "eager")  # SDPA has no soft cap

    def train(self, mode: bool = True) -> "LanguageModel":
        super().train(mode)
        if self.reference is not None:
            self.reference.eval()
        return self

    def use_flash(self, device: torch.device, dtype: torch.dtype, shares: bool = False) -> str | None:
        """Switch the variable-length kernel on for each size of head where it proves right. Says where it does not."""
        sizes = head_sizes(model for model in (self.policy, self.reference) if model is not None)
        if not sizes:
            return "Attention runs one example at a time, because the model's layers do not give their head size."
        faults = {size: fault for size in sizes if (fault := varlen_fault(device, dtype, size, shares))}
        self.flash_sizes = [size for size in sizes if size not in faults]
        notices = [
            f"Attention with heads of size {size} runs one example at a time, "
            f"because the flash kernel failed its check: {fault.rstrip('.')}."
            for size, fault in faults.items()
        ]
        return " ".join(notices) or None

    def features(self, model: Any, batch: Batch) -> Tensor:
        """Hidden states at the target positions, or the logits there on the plain path."""
        inputs: dict[str, Any] = {**batch["inputs"], "use_cache": False}
        if self.packed:
            padding = batch["context_slice"]["padding"] if "context_slice" in batch else 0
            lengths = [*batch["lengths"], padding] if padding else batch["lengths"]
            inputs["segments"] = Segments(
                lengths,
                self.flash_sizes,
                batch["targets"].device,
                self.context,
                self.fused_attention,
                batch["shared"],
                self.repeated_length,
            )
            self.rotary.longest = max(inputs["segments"].key_lengths[: len(batch["lengths"])]) if self.context else None
        experts.start_counting(self.experts)
        if self.mixer_batches:
            self.mixer_batches.arrange(batch["lengths"], batch["targets"].device)
        if self.router_loss:
            inputs["output_router_logits"] = True
        has_own_head = self.chunked_head is None and not hasattr(model, SCORE)
        outputs = model(**inputs) if has_own_head else model.base_model(**inputs)
        features = outputs.logits if has_own_head else outputs[0]
        self.router_balance = getattr(outputs, "aux_loss", None) if self.router_loss else None
        chosen: Tensor = features.flatten(0, 1).index_select(0, batch["positions"])
        return chosen

    @contextmanager
    def _frozen(self) -> Iterator[Any]:
        if self.reference is not None:
            yield self.reference
            return
        from launcher.models.adapters import as_reference

        training = self.policy.training
        with as_reference(self.adapted):
            yield self.policy.eval()
        self.policy.train(training)

    def _reference_features(self, batch: Batch) -> Tensor:
        with torch.no_grad(), self._frozen() as model:
            return self.features(model, batch)

    def sums(self, objective: Objective, batch: Batch) -> dict[str, Tensor]:
        """The objective's, and what a mixture of experts adds, which is of the last forward pass: the policy's."""
        sums = objective.loss(self, batch)
        if (balance := self.router_balance) is not None:
            weight = self.policy.config.get_text_config().router_aux_loss_coef * objective.count(batch)
            sums["loss"], self.router_balance = sums["loss"] + weight * balance, None
        if self.experts:
            sums[EXPERT_LOADS] = experts.loads(self.experts, _real_tokens(batch))
        return sums

    def scores(self, batch: Batch) -> Tensor:
        """The score head's outputs, a row for each sequence."""
        own: Tensor = self.policy.score(self.features(self.policy, batch)).float()
        return self.context.gather(own, batch) if self.context else own

    def next_token_loss(self, batch: Batch, kl_beta: float) -> dict[str, Tensor]:
        """Summed over the targets: cross-entropy, plus `kl_beta` times the KL divergence from the reference."""
        reference = self._reference_features(batch) if kl_beta else None
        features = self.features(self.policy, batch)
        if self.chunked_head is not None:
            loss, divergence, *hits = self.chunked_head(
                features, reference, batch["targets"], beta=kl_beta, per_token=False
            )
        else:
            logprobs = features.log_softmax(dim=-1, dtype=torch.float32)
            loss, divergence = functional.nll_loss(logprobs, batch["targets"], reduction="sum"), None
            hits = [] if torch.is_grad_enabled() else [(logprobs.argmax(dim=-1) == batch["targets"]).sum().float()]
            if reference is not None:
                divergence = (logprobs.exp() * (logprobs - reference.log_softmax(dim=-1, dtype=torch.float32))).sum()
                loss = loss + kl_beta * divergence
        sums = {"loss": loss, "kl": divergence} if kl_beta else {"loss": loss}
        sums |= {"token_accuracy": hits[0]} if hits else {}  # only in an evaluation
        if self.context:
            return dict(zip(sums, self.context.sum(torch.stack(list(sums.values()))), strict=True))
        return sums

    def token_losses(self, batch: Batch, with_reference: bool = False, temperature: float = 1.0) -> TokenLosses:
        reference_features = self._reference_features(batch) if with_reference else None
        features, targets = self.features(self.policy, batch), batch["targets"]
        if self.chunked_head is not None:
            policy, reference = self.chunked_head(
                features, reference_features, targets, per_token=True, temperature=temperature
            )
        else:
            policy, reference = (
                functional.cross_entropy(features.float() / temperature, targets, reduction="none"),
                None,
            )
            if reference_features is not None:
                reference = functional.cross_entropy(
                    reference_features.float() / temperature, targets, reduction="none"
                )
        if self.context:
            policy = self.context.gather(policy, batch)
            reference = None if reference is None else self.context.gather(reference, batch)
        return TokenLosses(policy, reference)

    def divergences(self, batch: Batch, mix: float, temperature: float, sampled_at: float = 1.0) -> Divergences:
        """`kernels/divergence.py` says what the numbers mean."""
        assert self.common_words
        comparison = Comparison(mix, temperature, self.common_words, sampled_at)
        reference, features = self._reference_features(batch), self.features(self.policy, batch)
        if self.chunked_head is not None:
            kind = partial(ChunkedDivergence, comparison=comparison)
            found = self.chunked_head(features, reference, batch["targets"], kind=kind)
        else:
            found = comparison(features.float(), reference.float(), batch["targets"])
        return Divergences(*(self.context.gather(each, batch) if self.context else each for each in found))

    def sequence_log_ratios(self, batch: Batch) -> Tensor:
        """For each sequence, the log-probability of its targets under the policy, less that under the reference."""
        losses = self.token_losses(batch, with_reference=True)
        assert losses.reference is not None
        token_log_ratios = losses.reference - losses.policy
        return torch.stack([part.sum() for part in token_log_ratios.split(batch["target_counts"])])
