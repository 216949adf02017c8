"""Classification: a head that gives each text one of the data's labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from launcher.objectives.base import Objective
from launcher.settings import Section, Text

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.tasks.causal_lm.model import LanguageModel


class Settings(Section):
    """The `classify.*` keys."""

    labels: tuple[Text, ...] = ()
    """The classes in order. Rows give these names, or their numbers from 0. By default the model's, or the data's."""


class Classify(Objective):
    """Cross-entropy of each row's class, on a score head with an output for each class."""

    sections: ClassVar = {"classify": Settings}
    labels, scores = "class", True

    @property
    def named_classes(self) -> tuple[str, ...]:
        return tuple(self.spec.get("classify.labels"))

    def naming_classes(self, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
        return {"classify.labels": tuple(names)}

    def describe(self) -> str:
        return "classification"

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        from torch.nn import functional

        logits, labels = model.scores(batch), batch["labels"]
        loss = functional.cross_entropy(logits, labels, reduction="sum")
        return {"loss": loss, "accuracy": (logits.argmax(dim=1) == labels).sum()}
