"""The head of reward models and classifiers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from launcher.errors import Refusal
from launcher.models.heads.base import Head

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.tasks.causal_lm.model import LanguageModel


class ScoreHead(Head):
    """A linear layer on a sequence's last token, with an output for each class, or one. Read it with `scores`."""

    predicts_tokens = False
    output_name, pipeline_tag, peft_task_type = "scores", "text-classification", "SEQ_CLS"
    auto_class = "AutoModelForSequenceClassification"

    def check(self, empty_model: Any) -> None:
        self.as_stock(empty_model, {})
        if self.spec.model.router_loss:
            raise Refusal("model.router_loss comes only with the model's own head, and this objective has another.")

    def build(self, model: Any, classes: Sequence[str], folder: Path | None) -> None:
        from launcher.models.classifiers import SCORE, add_score_head
        from launcher.models.loading.stored import stored_tensors

        add_score_head(model, len(classes) or 1, stored_tensors(folder, f"{SCORE}.weight") if folder else [])

    def new_weight(self, model: Any) -> Tensor:
        weight: Tensor = model.score.weight.detach().clone()
        return weight

    def fullest_mask(self, length: int) -> NDArray[np.bool_]:
        return np.arange(length) == length - 1

    def read_positions(self, positions: Tensor) -> Tensor:
        return positions + 1  # a token's score is read at that token, not before it

    def outputs(self, model: LanguageModel, batch: Batch) -> Tensor:
        return model.scores(batch)

    def config(self, classes: Sequence[str], tokenizer: Any) -> dict[str, Any]:
        from launcher.models.classifiers import head_settings, pad_token

        return head_settings(classes, pad_token(tokenizer), self.spec.chosen_objective.problem)

    def as_stock(self, model: Any, config: dict[str, Any]) -> Any:
        from launcher.models.classifiers import as_classifier

        return as_classifier(model, config, self.spec.model.trust_remote_code)
