"""Steps from data that is read as the run goes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.child.client import Child, ChildFailed
from launcher.data.examples import Example
from launcher.data.formats import row_format_of
from launcher.data.held_out import PROMPT, TOKENS
from launcher.data.order import Mixture
from launcher.data.step_sources.base import Selection, StepSource, Worker
from launcher.errors import StepFailed
from launcher.models.heads import head_of
from launcher.spec.quantities import seconds
from launcher.spec.schema import Spec

if TYPE_CHECKING:
    from launcher.data.corpus import Corpus
    from launcher.data.stream.mixing import Step

_MOST_NOTES, _MOST_STEPS_AHEAD = 10, 1000


class Stream(StepSource):
    """Rank 0 has the data read and tokenised ahead, in a process of its own, and sends each step to all ranks.

    Its `examples` are only each source's first block, which stands for the rest in the plan.
    """

    def __init__(self, examples: Selection, spec: Spec, mixture: Mixture, corpus: Corpus, pads: bool = False) -> None:
        super().__init__(examples, spec, mixture)
        self.corpus, self.pads = corpus, pads
        self.reader: Child | None = None
        self.state: list[dict[str, Any]] = []
        self.last_metrics: dict[str, float] = {}
        self.notes = 0

    @property
    def total_steps(self) -> int:
        return self.spec.train.steps or 0

    def _selection(self, examples: list[Example]) -> Selection:
        padded = [max(len(each.ids) for each in example.sequences) * len(example.sequences) for example in examples]
        return Selection.of(examples, [each.size for each in examples], padded if self.pads else None)

    def largest(self) -> Selection:
        """A later row may be as long as the limit, whatever the first ones are."""
        longest = row_format_of(self.spec).worst_case(head_of(self.spec).fullest_mask(self.spec.data.max_length))
        shortest = list(self.examples.take([int(self.examples.sizes.argmin())]))
        longest.sequences[0].ids[-1] = shortest[0].sequences[0].ids[-1]  # some heads look for the end token
        count = self.spec.train.global_batch_size or math.ceil(
            (self.spec.train.global_batch_tokens or 0) / longest.size
        )
        return self._selection([longest] * count + shortest)

    def start(self, worker: Worker) -> None:
        self.worker = worker

    def _start_reader(self) -> Child:
        from launcher.data.stream import mixing

        train, evaluation = self.spec.train, self.spec.eval
        trained, scored = self.corpus.train.keys(), self.corpus.eval.keys()
        if evaluation.is_named and len(scored):
            scored = self.corpus.all_evaluation.keys() if evaluation.keep_apart else scored[:0]
        # What the first block trains on all the same is shared by too many rows to be kept apart.
        prompts, tokens = ({*scored[:, part].tolist()} - {*trained[:, part].tolist()} for part in (PROMPT, TOKENS))
        apart = mixing.KeptApart(frozenset(prompts if evaluation.keep_apart else ()), frozenset(tokens))
        step_tokens = train.global_batch_tokens or (train.global_batch_size or 1) * self.examples.sizes.mean()
        steps_ahead = min(2 + int(self.examples.sizes.sum() // step_tokens), _MOST_STEPS_AHEAD)  # about a block
        reader = Child(Path(__file__).parents[1] / "stream" / "serving.py", "ReadAhead")
        self._call(reader, "start", self.spec.model_dump_json(), apart, self.state, steps_ahead)
        return reader

    def _call(self, reader: Child, method: str, *arguments: Any) -> Any:
        limit = 4 * seconds(self.spec.hardware.hang_timeout)
        return reader.call(method, *arguments, seconds=limit, heartbeat=self.worker.heartbeat)

    def _next(self) -> Step | tuple[str, ...]:
        try:
            self.reader = self.reader or self._start_reader()
            found: Step | tuple[str, ...] = self._call(self.reader, "next", seconds(self.spec.hardware.hang_timeout))
        except ChildFailed as failure:
            return (f"the reader of the data {failure.happened}.",)
        return found

    def step(self, number: int) -> Selection:
        group = self.worker.strategy.group
        with self.worker.waiting():
            step = group.broadcast(self._next() if group.is_first else None)
        if isinstance(step, tuple):
            raise StepFailed(*step)
        assert step
        for note in step.notes[: max(0, _MOST_NOTES - self.notes)]:
            self.worker.note(note)
        self.notes += len(step.notes)
        self.state, self.last_metrics = step.state, step.metrics
        if number == self.total_steps and (bad := step.metrics["bad_rows"]):
            self.worker.note(f"Bad rows that were skipped in all: {bad:,}.")
        return self._selection(step.examples)

    def metrics(self) -> dict[str, float]:
        return self.last_metrics

    def trained(self, steps: int) -> Iterator[Selection]:
        return (self.step(number) for number in range(1, steps + 1))

    def close(self) -> None:
        if self.reader:
            self.reader.close()

    def state_dict(self) -> dict[str, Any]:
        return {"sources": self.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state["sources"]
