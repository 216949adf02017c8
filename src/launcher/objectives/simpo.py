"""Simple preference optimisation."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from launcher.objectives.base import Objective
from launcher.settings import NonNegative, Positive, Section

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.tasks.causal_lm.model import LanguageModel


class Settings(Section):
    """The `simpo.*` keys."""

    beta: Positive = 2.0
    """A response's reward is this times its tokens' mean log-probability."""
    gamma: NonNegative = 0.5
    """The margin by which the chosen response's reward is to pass the rejected one's."""


class Simpo(Objective):
    """The sigmoid loss on the difference of two responses' mean log-probabilities. It has no reference model."""

    sections: ClassVar = {"simpo": Settings}
    pairs = suits_encoder_decoders = True

    def describe(self) -> str:
        return f"SimPO, beta {self.spec.get('simpo.beta'):g}, gamma {self.spec.get('simpo.gamma'):g}"

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        import torch
        from torch.nn import functional

        losses = model.token_losses(batch).policy.split(batch["target_counts"])
        rewards = -self.spec.get("simpo.beta") * torch.stack([each.mean() for each in losses])
        margins = rewards[0::2] - rewards[1::2]
        loss = -functional.logsigmoid(margins - self.spec.get("simpo.gamma")).sum()
        return {"loss": loss, "margin": margins.sum(), "accuracy": (margins > 0).sum()}
