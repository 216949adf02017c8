"""The head that predicts the next token."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from launcher.models.heads.base import Head

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.tasks.causal_lm.model import LanguageModel


class TokenHead(Head):
    """The model's own output embeddings. An objective reads them with `token_losses` or `next_token_loss`."""

    predicts_tokens = True
    output_name, pipeline_tag, peft_task_type = "log-probabilities", "text-generation", "CAUSAL_LM"

    def fullest_mask(self, length: int) -> NDArray[np.bool_]:
        return np.arange(length) > 0  # nothing comes before the first token to predict it from

    def outputs(self, model: LanguageModel, batch: Batch) -> Tensor:
        return -model.token_losses(batch).policy
