"""Next-token loss on the targets, with an optional penalty on the KL divergence from the reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from launcher.objectives.base import Objective
from launcher.settings import NonNegative, Section

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.tasks.causal_lm.model import LanguageModel


class Kl(Section):
    """The `kl.*` keys."""

    beta: NonNegative = 0.0
    """Weight of a penalty on each target token's KL divergence from the reference; 0 is none."""


def _cross_entropies(model: LanguageModel, batch: Batch) -> Tensor:
    import torch

    return torch.stack([each.mean() for each in model.token_losses(batch).policy.split(batch["target_counts"])])


class Sft(Objective):
    """Supervised fine-tuning, which is the default."""

    sections: ClassVar = {"kl": Kl}
    suits_encoder_decoders = True

    @property
    def needs_reference(self) -> bool:
        return bool(self.spec.get("kl.beta"))

    @property
    def compares_distributions(self) -> bool:
        return self.needs_reference

    def describe(self) -> str | None:
        return f"KL penalty, beta {self.spec.get('kl.beta'):g}" if self.needs_reference else None

    def example_losses(self) -> Callable[[LanguageModel, Batch], Tensor] | None:
        is_plain = type(self).loss is Sft.loss and not self.needs_reference  # a subclass may have another loss
        return _cross_entropies if is_plain else None

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        return model.next_token_loss(batch, self.spec.get("kl.beta"))
