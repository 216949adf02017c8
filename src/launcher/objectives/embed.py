"""Embeddings: each anchor is to be nearer to its positive than to any other text of the step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from launcher.errors import Refusal
from launcher.objectives.base import Objective
from launcher.settings import Positive, Section

if TYPE_CHECKING:
    from torch import Tensor


class Settings(Section):
    """The `embed.*` keys."""

    temperature: Positive = 0.05
    """Cosines are divided by this. It is one over sentence-transformers' `scale`."""
    pooling: Literal["auto", "mean", "cls", "lasttoken", "max", "weightedmean"] = "auto"
    """`auto`: the base's own. If it has none, an encoder's mean or a decoder's last token."""
    query_prompt: str | None = None
    """Text to put before each anchor. By default the base's own, and the result keeps it."""
    document_prompt: str | None = None
    """The same for positives and negatives."""


class Embed(Objective):
    """The contrastive loss is over the whole step, so `tasks/encoder/contrastive.py` works it out before the passes.

    That gives each embedding its gradient, and a micro-batch only carries those on into the model.
    """

    sections: ClassVar = {"embed": Settings}
    row_format, head = "retrieval", "embedding"

    def describe(self) -> str:
        return f"embeddings, against all the step's other texts, temperature {self.spec.get('embed.temperature'):g}"

    def check(self) -> None:
        if self.spec.model.dropout or self.spec.lora.dropout:
            raise Refusal(
                "objective=embed runs each text twice, and dropout would make the two differ.",
                "Unset it: ~model.dropout ~lora.dropout",
            )
        if not self.spec.train.global_batch_size and self.spec.train.global_batch_tokens:
            raise Refusal("objective=embed needs train.global_batch_size, which decides how many negatives there are.")

    def loss(self, model: Any, batch: Any) -> dict[str, Tensor]:
        embeddings = model.embeddings(batch)
        if "gradient" not in batch:  # a trial, or a rank with no text of its own
            return {"loss": embeddings.sum() * 0}
        carrying = (embeddings * batch["gradient"]).sum()
        return {"loss": carrying - carrying.detach() + batch["step_loss"].sum()}
