"""Direct preference optimisation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from launcher.objectives.base import Objective
from launcher.settings import Expects, Positive, Section

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.tasks.causal_lm.model import LanguageModel


class Settings(Section):
    """The `dpo.*` keys."""

    beta: Positive = 0.1
    """How strongly DPO holds the model to the reference."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5), Expects("a number from 0 to below 0.5")] = 0.0
    """The share of preferences that are taken to be wrong (conservative DPO)."""


class Dpo(Objective):
    """The sigmoid loss on how much more than the reference the policy prefers the chosen response."""

    sections: ClassVar = {"dpo": Settings}
    pairs = True

    @property
    def needs_reference(self) -> bool:
        return True

    def describe(self) -> str:
        return f"DPO, beta {self.spec.get('dpo.beta'):g}"

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        from torch.nn import functional

        # A sequence's reward is beta · log(policy / reference).
        rewards = self.spec.get("dpo.beta") * model.sequence_log_ratios(batch)
        margins = rewards[0::2] - rewards[1::2]
        doubt = self.spec.get("dpo.label_smoothing")
        losses = -(1 - doubt) * functional.logsigmoid(margins) - doubt * functional.logsigmoid(-margins)
        return {"loss": losses.sum(), "margin": margins.sum(), "accuracy": (margins > 0).sum()}
