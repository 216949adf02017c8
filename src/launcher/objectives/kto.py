"""Kahneman-Tversky optimisation, on responses that are each labelled good or bad."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from launcher.objectives.base import Objective
from launcher.settings import Positive, Section

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.tokens import Example, Tokens
    from launcher.objectives.base import Measure
    from launcher.tasks.language_model import Batch, LanguageModel


class Settings(Section):
    beta: Positive = 0.1
    """How strongly KTO holds the model to the reference."""
    desirable_weight: Positive = 1.0
    """Weight of the rows whose label is true."""
    undesirable_weight: Positive = 1.0
    """Weight of the others."""


class Kto(Objective):
    sections: ClassVar = {"kto": Settings}
    labels = "verdict"
    baseline: float | None = 0.0
    """The step's estimate of the KL divergence from the reference. None while it is being measured."""

    @property
    def needs_reference(self) -> bool:
        return True

    def describe(self) -> str:
        return f"KTO, beta {self.spec.get('kto.beta'):g}"

    def _mismatched(self, asked: Tokens, answered: Tokens) -> Example:
        """One example's prompt with another's response."""
        import numpy as np

        prompt, response = asked.ids[: asked.response_start], answered.ids[answered.response_start :]
        ids = np.concatenate([prompt, response])[: self.spec.data.max_length]
        return (asked._replace(ids=ids, trained=np.arange(len(ids)) >= len(prompt)),)

    def before_passes(self, examples: Iterable[Example], measure: Measure) -> None:
        """Over the whole step, so that the result does not depend on how it is split."""
        sequences = [sequence for (sequence,) in examples]
        self.baseline = None
        mismatched = [self._mismatched(each, sequences[index - 1]) for index, each in enumerate(sequences)]
        self.baseline = max(measure(mismatched)["loss"], 0.0)

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        import torch

        own, frozen = model.token_losses(batch, with_reference=True)
        ratios = torch.stack([part.sum() for part in (frozen - own).split(batch["target_counts"])])
        if self.baseline is None:
            return {"loss": ratios.sum()}
        settings, is_good = self.spec.get("kto"), batch["labels"].bool()
        gains = settings.beta * torch.where(is_good, ratios - self.baseline, self.baseline - ratios)
        weights = torch.where(is_good, settings.desirable_weight, settings.undesirable_weight)
        sums = {
            "margin": gains.sum(),
            "accuracy": (gains > 0).sum(),
            "kl": torch.full_like(ratios, self.baseline).sum(),
        }
        return {"loss": (weights * torch.sigmoid(-gains)).sum(), **sums}
