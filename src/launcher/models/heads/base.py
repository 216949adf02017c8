"""What the task, the planner and the results ask of a head."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from launcher.spec.schema import Spec

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.tasks.causal_lm.model import LanguageModel


class Head(ABC):
    """What turns hidden states into a model's outputs: how it is built, read, exported and described.

    The defaults are for a head that the model has already.
    """

    predicts_tokens: ClassVar[bool]
    """Whether it is the model's output embeddings. Only then is there a chunked loss, or any text to generate."""
    output_name: ClassVar[str]
    """What `outputs` gives, in the words of the card."""
    pipeline_tag: ClassVar[str]
    """The hub's name for such a model."""
    peft_task_type: ClassVar[str]
    library: ClassVar[str] = "transformers"
    """What loads a whole model that has it."""
    auto_class: ClassVar[str | None] = None
    """What loads the result in transformers, where that is not the base's class."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def check(self, empty_model: Any) -> None:  # noqa: B027
        """Raises a `Refusal` if this model or recipe cannot have such a head."""

    def build(self, model: Any, classes: Sequence[str], folder: Path | None) -> None:  # noqa: B027
        """Puts it on the model. `folder` has the model's files, where values are needed and not only shapes."""

    def new_weight(self, model: Any) -> Tensor | None:
        """What `build` made, so that stock libraries can be given the same for a comparison."""
        return None

    @abstractmethod
    def fullest_mask(self, length: int) -> NDArray[np.bool_]:
        """The loss mask of a sequence in which it reads all that it can."""

    def read_positions(self, positions: Tensor) -> Tensor:
        """Where it reads the hidden states, given the position before each token in the loss mask."""
        return positions

    @abstractmethod
    def outputs(self, model: LanguageModel, batch: Batch) -> Tensor:
        """What a checkpoint records of the live model, and a result must give too."""

    def config(self, classes: Sequence[str], tokenizer: Any) -> dict[str, Any]:
        """What a result's config has beyond its base's."""
        return {}

    def as_stock(self, model: Any, config: dict[str, Any]) -> Any:
        """The model in transformers' own class for this head."""
        return model
