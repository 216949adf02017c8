"""Dynamic fine-tuning: next-token loss in which each token counts by the probability that the model gives it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.objectives.base import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.tasks.causal_lm.model import LanguageModel


class Dft(Objective):
    """Each token's cross-entropy, times its probability. No gradient passes through that weight."""

    def describe(self) -> str:
        return "dynamic fine-tuning (DFT)"

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        cross_entropies = model.token_losses(batch).policy
        probabilities = (-cross_entropies.detach()).exp()
        return {"loss": (probabilities * cross_entropies).sum(), "nll": cross_entropies.sum()}
