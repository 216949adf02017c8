"""Classification and regression: a head that gives each text one of the data's labels, several, or a number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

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
    problem: Literal["auto", "single_label", "multi_label", "regression"] = "auto"
    """`auto`: `multi_label` where rows have lists of labels, and `regression` where they have many fractions."""


class Classify(Objective):
    """As in transformers: cross-entropy for one class, its binary form for several, and squared error for a number."""

    sections: ClassVar = {"classify": Settings}
    labels, scores = "class", True

    @property
    def named_classes(self) -> tuple[str, ...]:
        return tuple(self.spec.get("classify.labels"))

    def naming_classes(self, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
        return {"classify.labels": tuple(names)}

    @property
    def problem(self) -> str:
        return str(self.spec.get("classify.problem"))

    def describe(self) -> str:
        return {"multi_label": "multi-label classification", "regression": "regression"}.get(
            self.problem, "classification"
        )

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        from torch.nn import functional

        logits, labels = model.scores(batch), batch["labels"]
        if self.problem == "regression":
            errors = logits[:, 0] - labels
            return {"loss": errors.square().sum(), "absolute_error": errors.abs().sum()}
        if self.problem == "multi_label":
            loss = functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / labels.shape[1]
            given, wanted = logits > 0, labels > 0
            counts = {"_right": (given & wanted).sum(), "_named": given.sum() + wanted.sum()}
            return {"loss": loss, "accuracy": (given == wanted).all(dim=1).sum(), **counts}
        loss = functional.cross_entropy(logits, labels, reduction="sum")
        return {"loss": loss, "accuracy": (logits.argmax(dim=1) == labels).sum()}

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        if "_right" in means:  # micro F1 is a ratio of sums over all the rows
            right, named = means.pop("_right"), means.pop("_named")
            means["f1"] = 2 * right / named if named else 1.0
        return means
