"""A causal language model with its reference and losses, and the batches that it takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.data.tokens import Tokens
from launcher.models import experts
from launcher.models.scores import SCORE
from launcher.objectives import Objective
from launcher.tasks.attention import PACKED, Segments, head_sizes, varlen_fault
from launcher.tasks.context import Context
from launcher.tasks.head import ChunkedHead
from launcher.tasks.mixers import Rows, find_mixers
from launcher.tasks.rotary import WholePackRotary

Batch = dict[str, Any]
EXPERT_LOADS = "expert_loads"


def collate(sequences: Sequence[Tokens], packed: bool) -> Batch:
    """`positions` are the places, counted over the flattened batch, whose next token is in `targets`."""
    lengths = [len(sequence.ids) for sequence in sequences]
    width = max(lengths)

    def joined(arrays: Sequence[Any]) -> Any:
        return np.concatenate([array if packed else np.pad(array, (0, width - len(array))) for array in arrays])

    ids = joined([sequence.ids for sequence in sequences]).astype(np.int64)
    trained = np.flatnonzero(joined([sequence.trained for sequence in sequences]))
    inputs = {"input_ids": ids.reshape((1, -1) if packed else (-1, width))}
    if packed:
        inputs["position_ids"] = joined([np.arange(length) for length in lengths])[None]
    else:
        inputs["attention_mask"] = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    return {
        "inputs": {name: torch.tensor(array) for name, array in inputs.items()},
        "positions": torch.tensor(trained - 1),
        "targets": torch.tensor(ids[trained]),
        "lengths": lengths,
        "target_counts": [int(sequence.trained.sum()) for sequence in sequences],
    }


def _real_tokens(batch: Batch) -> Tensor:
    """False for padding."""
    if "attention_mask" in batch["inputs"]:
        mask: Tensor = batch["inputs"]["attention_mask"]
        return mask
    ids = batch["inputs"]["input_ids"]
    return torch.arange(ids.numel(), device=ids.device) < batch.get("real_tokens", ids.numel())


class LanguageModel(nn.Module):
    def __init__(
        self, policy: Any, reference: Any | None, packed: bool, chunked: bool, router_loss: bool = False
    ) -> None:
        """Without a `reference`, the policy under its starting adapter serves as one."""
        super().__init__()
        self.policy, self.reference = policy, reference
        self.head = ChunkedHead(policy, reference) if chunked else None
        self.packed, self.router_loss = packed, router_loss
        self.flash_sizes: list[int] = []
        self.fusions: dict[str, Any] = {}
        self.fused_attention: Any = None
        self.context: Context | None = None
        """Set where batches are split over ranks. The losses returned here are still those of the whole batch."""
        self.rotary = WholePackRotary([model for model in (policy, reference) if model and packed])
        self.adapted: list[Any] = []
        self.experts = list(filter(experts.is_taken_over, experts.fused_experts(policy).values()))
        self.router_balance: Tensor | None = None
        mixers = [mixer for model in (policy, reference) if model and packed for mixer in find_mixers(model)]
        self.rows = Rows(mixers) if mixers else None
        for model in (policy, reference):
            text = model and model.config.get_text_config()
            if text and (packed or getattr(text, "attn_logit_softcapping", None)):
                text._attn_implementation = PACKED if packed else "eager"  # SDPA has no soft cap

    def train(self, mode: bool = True) -> "LanguageModel":
        super().train(mode)
        if self.reference is not None:
            self.reference.eval()
        return self

    def use_flash(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Switch the variable-length kernel on for each size of head where it proves right. Says where it does not."""
        sizes = head_sizes(model for model in (self.policy, self.reference) if model is not None)
        if not sizes:
            return "Attention runs one example at a time, because the model's layers do not give their head size."
        faults = {size: fault for size in sizes if (fault := varlen_fault(device, dtype, size))}
        self.flash_sizes = [size for size in sizes if size not in faults]
        notices = [
            f"Attention with heads of size {size} runs one example at a time, "
            f"because the flash kernel failed its check: {fault.rstrip('.')}."
            for size, fault in faults.items()
        ]
        return " ".join(notices) or None

    def features(self, model: Any, batch: Batch) -> Tensor:
        """Hidden states at the target positions, or the logits there on the plain path."""
        inputs = {**batch["inputs"], "use_cache": False}
        if self.packed:
            lengths = [*batch["lengths"], batch["padding"]] if batch.get("padding") else batch["lengths"]
            inputs["segments"] = Segments(
                lengths, self.flash_sizes, batch["targets"].device, self.context, self.fused_attention
            )
            self.rotary.longest = max(batch["lengths"]) if self.context else None
        experts.start_counting(self.experts)
        if self.rows:
            self.rows.arrange(batch["lengths"], batch["targets"].device)
        if self.router_loss:
            inputs["output_router_logits"] = True
        has_own_head = self.head is None and not hasattr(model, SCORE)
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
        """The objective's, and what a mixture of experts adds. Objectives run the policy last."""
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
        reference = self._reference_features(batch) if kl_beta else None
        features = self.features(self.policy, batch)
        if self.head is not None:
            loss, divergence, *hits = self.head(features, reference, batch["targets"], kl_beta, False)
        else:
            logs = features.log_softmax(dim=-1, dtype=torch.float32)
            loss = divergence = functional.nll_loss(logs, batch["targets"], reduction="sum")
            hits = [] if torch.is_grad_enabled() else [(logs.argmax(dim=-1) == batch["targets"]).sum().float()]
            if reference is not None:
                divergence = (logs.exp() * (logs - reference.log_softmax(dim=-1, dtype=torch.float32))).sum()
                loss = loss + kl_beta * divergence
        sums = {"loss": loss, "kl": divergence} if kl_beta else {"loss": loss}
        sums |= {"token_accuracy": hits[0]} if hits else {}  # only in an evaluation
        if self.context:
            return dict(zip(sums, self.context.sum(torch.stack(list(sums.values()))), strict=True))
        return sums

    def token_losses(self, batch: Batch, with_reference: bool = False) -> tuple[Tensor, Any]:
        """Each target's cross-entropy under the policy and, if asked, under the reference."""
        reference, targets = self._reference_features(batch) if with_reference else None, batch["targets"]
        features = self.features(self.policy, batch)
        if self.head is not None:
            own, frozen = self.head(features, reference, targets, 0.0, True)
        else:
            own, frozen = (
                None if logits is None else functional.cross_entropy(logits.float(), targets, reduction="none")
                for logits in (features, reference)
            )
        if self.context:
            return self.context.gather(own, batch), None if frozen is None else self.context.gather(frozen, batch)
        return own, frozen
