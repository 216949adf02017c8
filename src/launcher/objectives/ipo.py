"""Identity preference optimisation."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from launcher.objectives.base import Objective
from launcher.settings import Positive, Section

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.tasks.causal_lm.model import LanguageModel


class Settings(Section):
    """The `ipo.*` keys."""

    beta: Positive = 0.1
    """The paper's tau. Each pair's margin is drawn towards 1 / (2 beta)."""


class Ipo(Objective):
    """A squared loss on DPO's margin, which so has a finite optimum. As in TRL, log-ratios are means over tokens."""

    sections: ClassVar = {"ipo": Settings}
    pairs = True

    @property
    def needs_reference(self) -> bool:
        return True

    def describe(self) -> str:
        return f"IPO, beta {self.spec.get('ipo.beta'):g}"

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        import torch

        pairs = zip(model.sequence_log_ratios(batch), batch["target_counts"], strict=True)
        log_ratios = torch.stack([summed / count for summed, count in pairs])
        margins = log_ratios[0::2] - log_ratios[1::2]
        loss = (margins - 1 / (2 * self.spec.get("ipo.beta"))).square().sum()
        return {"loss": loss, "margin": margins.sum(), "accuracy": (margins > 0).sum()}
