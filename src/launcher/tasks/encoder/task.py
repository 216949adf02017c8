"""An encoder, a sequence-to-sequence model or an embedding model as a `Task`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from launcher.data.batch import Batch
from launcher.data.examples import Example
from launcher.data.formats.retrieval import texts_of
from launcher.data.step_sources.base import Selection, StepSource
from launcher.spec.schema import Spec
from launcher.tasks.corpus_task import CorpusTask
from launcher.tasks.encoder import stock
from launcher.tasks.encoder.contrastive import Contrastive
from launcher.tasks.encoder.model import build, micro_batch


class EncoderTask(CorpusTask):
    """Its micro-batches are padded."""

    @cached_property
    def pad(self) -> int:
        """Any token would do under the attention mask, but some models count positions by this one."""
        return int(self.tokenizer.pad_token_id or 0)

    def build_model(self) -> nn.Module:
        return build(self.spec, self.corpus.classes, weights=True)

    def step_source(self, examples: Selection, spec: Spec) -> StepSource:
        rows = super().step_source(examples, spec)
        return Contrastive(rows, bool(self.corpus.streams), self.evaluation_sources()) if stock.embeds(spec) else rows

    def filler(self) -> Example:
        shortest: Example = super().filler()
        return Example(tuple(texts_of(shortest)[:1])) if stock.embeds(self.spec) else shortest

    def collate(self, examples: list[Example]) -> Batch:
        return micro_batch(examples, self.corpus.row_format, self.pad)

    def count(self, batch: Batch) -> int:
        return self.objective.count(batch)

    def loss(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        return self.objective.loss(model, batch)

    def example_losses(self) -> Callable[[Any, Any], Tensor] | None:
        return self.objective.example_losses()

    def metrics(self, means: dict[str, Any]) -> dict[str, float]:
        return self.objective.metrics(means)
