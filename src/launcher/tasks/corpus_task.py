"""What the built-in tasks have in common: their examples are those of a recipe's data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from launcher.data.corpus import Corpus, Examples
from launcher.data.examples import Example
from launcher.data.rows import Origin
from launcher.data.step_sources import step_source_for
from launcher.data.step_sources.base import Selection, StepSource
from launcher.models.loading.place import DTYPES
from launcher.models.tokenizer import load_tokenizer
from launcher.plan.schema import Plan
from launcher.spec.schema import Spec
from launcher.tasks.protocol import Split, Task


class CorpusTask(Task):
    """A subclass adds the model, the micro-batch and the loss."""

    def __init__(self, plan: Plan, corpus: Corpus) -> None:
        self.plan, self.spec, self.corpus = plan, plan.spec, corpus
        self.objective, self.dtype = plan.spec.chosen_objective, DTYPES[plan.precision]

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.spec.model)

    def examples(self, split: Split) -> Examples:
        return self.corpus.train if split == "train" else self.corpus.eval

    def sizes(self, split: Split) -> Any:
        return self.examples(split).sizes()

    def costs(self, split: Split) -> Any:
        return self.examples(split).sizes(padded=self.pads)

    def mixture(self) -> Sequence[tuple[int, float]]:
        return self.corpus.mixture

    def step_source(self, examples: Selection, spec: Spec) -> StepSource:
        return step_source_for(self.corpus, examples, spec, self.pads)

    def fingerprint(self) -> str:
        return self.corpus.fingerprint()

    def evaluation_fingerprint(self) -> str:
        return self.corpus.eval.fingerprint()

    def evaluation_sources(self) -> dict[str, int]:
        counts = self.corpus.eval.counts()
        return dict(zip(self.spec.data.source_names, counts, strict=True)) if len(counts) > 1 else {}

    def origin(self, example: Example) -> Origin | None:
        return example.origin

    def as_text(self, example: Example) -> str:
        sequences = self.corpus.row_format.shown_sequences(example).values()
        texts = [self.tokenizer.decode(each.without_media().ids.tolist()) for each in sequences]
        fields = [f"{name}: {value}" for name, value in self.corpus.row_format.shown_fields(example).items()]
        return "\n\n".join([*texts, *fields])
