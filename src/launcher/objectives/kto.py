"""Kahneman-Tversky optimisation, on responses that are each labelled good or bad."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from launcher.objectives.base import Objective
from launcher.settings import Positive, Section

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.data.examples import Example
    from launcher.objectives.base import Measure
    from launcher.tasks.causal_lm.model import LanguageModel


class Settings(Section):
    """The `kto.*` keys."""

    beta: Positive = 0.1
    """How strongly KTO holds the model to the reference."""
    desirable_weight: Positive = 1.0
    """Weight of the rows whose label is true."""
    undesirable_weight: Positive = 1.0
    """Weight of the others."""


class Kto(Objective):
    """Raises good responses above a baseline, and lowers bad ones. The baseline takes passes of its own."""

    sections: ClassVar = {"kto": Settings}
    labels = "verdict"
    baseline: float | None = 0.0
    """The step's estimate of the KL divergence from the reference. None while it is being measured."""

    @property
    def needs_reference(self) -> bool:
        return True

    def describe(self) -> str:
        return f"KTO, beta {self.spec.get('kto.beta'):g}"

    def _mismatched(self, asked: Example, answered: Example) -> Example:
        """One example's prompt with another's response."""
        import numpy as np

        (first,), (second,) = asked.sequences, answered.sequences
        prompt, response = first.ids[: first.response_start], second.ids[second.response_start :]
        ids = np.concatenate([prompt, response])[: self.spec.data.max_length]
        return replace(asked, sequences=(first._replace(ids=ids, loss_mask=np.arange(len(ids)) >= len(prompt)),))

    def before_passes(self, examples: Iterable[Example], measure: Measure) -> None:
        """Over the whole step, so that the result does not depend on how it is split."""
        examples = list(examples)
        self.baseline = None
        mismatched = [self._mismatched(each, examples[index - 1]) for index, each in enumerate(examples)]
        self.baseline = max(measure(mismatched)["loss"], 0.0)

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        import torch

        log_ratios = model.sequence_log_ratios(batch)
        if self.baseline is None:
            return {"loss": log_ratios.sum()}
        settings, is_good = self.spec.get("kto"), batch["labels"].bool()
        gains = settings.beta * torch.where(is_good, log_ratios - self.baseline, self.baseline - log_ratios)
        weights = torch.where(is_good, settings.desirable_weight, settings.undesirable_weight)
        sums = {
            "margin": gains.sum(),
            "accuracy": (gains > 0).sum(),
            "kl": torch.full_like(log_ratios, self.baseline).sum(),
        }
        return {"loss": (weights * torch.sigmoid(-gains)).sum(), **sums}
