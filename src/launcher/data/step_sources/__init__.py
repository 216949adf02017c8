"""One file for each way of choosing a step's examples. An objective names the one that it needs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.data.step_sources.base import Selection, StepSource
from launcher.plugins import choices
from launcher.spec.schema import Spec

if TYPE_CHECKING:
    from launcher.data.corpus import Corpus


def step_source_of(spec: Spec) -> type[StepSource]:
    kind: type[StepSource] = choices(__name__, first="indexed")[spec.chosen_objective.step_source]
    return kind


def step_source_for(corpus: Corpus, examples: Selection, spec: Spec, pads: bool = False) -> StepSource:
    """`examples` are the corpus's training examples."""
    if corpus.streams:
        from launcher.data.step_sources.stream import Stream

        return Stream(examples, spec, corpus.mixture, corpus, pads)
    return step_source_of(spec)(examples, spec, corpus.mixture)
