"""Dynamic fine-tuning: next-token loss in which each token counts by the probability that the model gives it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.objectives.base import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.tasks.language_model import Batch, LanguageModel


class Dft(Objective):
    def describe(self) -> str:
        return "dynamic fine-tuning (DFT)"

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        cross_entropies, _ = model.token_losses(batch)
        probabilities = (-cross_entropies.detach()).exp()
        return {"loss": (probabilities * cross_entropies).sum(), "nll": cross_entropies.sum()}
