"""The head of embedding models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from launcher.models.heads.base import Head

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch


class EmbeddingHead(Head):
    """Pooling over a text's tokens. Read it with `embeddings`."""

    predicts_tokens = False
    output_name, pipeline_tag, peft_task_type = "embeddings", "sentence-similarity", "FEATURE_EXTRACTION"
    library = "sentence-transformers"

    def fullest_mask(self, length: int) -> NDArray[np.bool_]:
        return np.ones(length, np.bool_)

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        embeddings: Tensor = model.embeddings(batch)
        return embeddings
