"""A reward model: a head that is to score each chosen response above the rejected one (Bradley-Terry)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.objectives.base import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.tasks.causal_lm.model import LanguageModel


class Reward(Objective):
    """The sigmoid loss on the difference between a pair's two scores."""

    pairs = scores = True

    def describe(self) -> str:
        return "a reward model"

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        from torch.nn import functional

        rewards = model.scores(batch)[:, 0]
        margins = rewards[0::2] - rewards[1::2]
        return {"loss": -functional.logsigmoid(margins).sum(), "margin": margins.sum(), "accuracy": (margins > 0).sum()}
