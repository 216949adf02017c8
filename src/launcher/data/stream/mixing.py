"""From the blocks of all sources to steps. `ReadAhead` makes them early, in a process of its own."""

import math
import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from launcher.data.cache import keys_of
from launcher.data.examples import EncodedRow, Example
from launcher.data.order import permutation
from launcher.data.parsing.media import NeedsTower
from launcher.data.stream.blocks import Blocks, Cursor
from launcher.data.stream.listing import Listing
from launcher.errors import Refusal
from launcher.models.tokenizer import load_tokenizer
from launcher.noise import quiet_libraries
from launcher.spec.schema import Spec
from launcher.units import duration

_LOOK_EVERY = 0.5


class KeptApart(NamedTuple):
    """The keys of the evaluation's rows, which no step may have."""

    prompts: frozenset[int] = frozenset()
    tokens: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Step:
    """Its examples, with the state of the stream behind it."""

    examples: list[Example]
    state: list[dict[str, Any]]
    notes: list[str]
    metrics: dict[str, float]


class _Source:
    """One source's examples, one at a time and without end."""

    def __init__(self, blocks: Blocks, spec: Spec, apart: KeptApart, notes: list[str]) -> None:
        self.blocks, self.spec, self.apart, self.notes = blocks, spec, apart, notes
        self.before = Cursor()
        """The cursor before the block that is being used."""
        self.block: list[Example | None] = []
        self.used = self.examples = self.tokens = 0

    def state(self) -> dict[str, Any]:
        counts = {"used": self.used, "examples": self.examples, "tokens": self.tokens}
        return {"pieces": len(self.blocks.listing), "before": self.before.model_dump(mode="json"), **counts}

    def restore(self, state: dict[str, Any]) -> None:
        self.examples, self.tokens, before = state["examples"], state["tokens"], Cursor.model_validate(state["before"])
        if state["pieces"] != len(self.blocks.listing):
            self.notes.append(f"{self.blocks.listing.source.path} has other files now, so it begins a new epoch.")
            self.before = self.blocks.cursor = Cursor(epoch=before.epoch + 1)
            return
        self.blocks.cursor = before
        self._read()  # its bad rows have been told of
        self.used = state["used"]

    def _is_kept_apart(self, row: EncodedRow) -> bool:
        prompt, tokens = np.frombuffer(keys_of(row), np.uint64).tolist()
        return prompt in self.apart.prompts or tokens in self.apart.tokens

    def _read(self) -> list[str]:
        """An example that is left out keeps its place, so that other evaluation data does not shift the order."""
        self.before, self.block, self.used = self.blocks.cursor.model_copy(deep=True), [], 0
        rows, faults = self.blocks.read()
        for row in rows:
            origin, is_apart = row.row.origin(self.blocks.listing.source.path or ""), self._is_kept_apart(row)
            for example in row.examples:
                is_left_out = is_apart or example.size < self.spec.data.min_length
                self.block.append(None if is_left_out else replace(example, origin=origin))
        if self.spec.train.shuffle:
            order = permutation(len(self.block), *self.blocks.seeds, self.before.epoch, self.before.blocks)
            self.block = [self.block[index] for index in order.tolist()]
        return faults

    def next(self) -> Example:
        """It stays the next until it is taken."""
        first_epoch = self.blocks.cursor.epoch
        while True:
            while self.used < len(self.block):
                if example := self.block[self.used]:
                    return example
                self.used += 1
            if self.blocks.cursor.epoch > first_epoch + 1:
                raise Refusal(f"no row of {self.blocks.listing.source.path} is left to train on.")
            self.notes += [f"Skipped {fault}" for fault in self._read()]

    def take(self) -> Example:
        example = self.next()
        self.used, self.examples, self.tokens = self.used + 1, self.examples + 1, self.tokens + example.size
        return example


class Mixer:
    """Each example comes from the source that is furthest behind its share. So the mix holds in every step."""

    def __init__(self, spec: Spec, apart: KeptApart, state: Sequence[dict[str, Any]] = ()) -> None:
        self.spec, self.apart, self.first_state = spec, apart, state
        self.sources: list[_Source] = []
        self.notes: list[str] = []

    def _start(self) -> None:
        spec, tokenizer = self.spec, load_tokenizer(self.spec.model)
        for number, source in enumerate(spec.data.entries):
            blocks = Blocks(Listing(source, spec), number, spec, tokenizer, tries=math.inf)
            self.sources.append(_Source(blocks, spec, self.apart, self.notes))
        if self.first_state and len(self.first_state) != len(self.sources):
            self.notes.append("There are other sources now, so each is read from its start.")
        else:
            for each, state in zip(self.sources, self.first_state, strict=False):
                each.restore(state)

    def _furthest_behind(self) -> _Source:
        def progress(source: _Source) -> float:
            listing = source.blocks.listing
            if not (weight := getattr(listing.source, "weight", None)):  # all then end at about the same time
                return source.tokens / listing.size
            return (source.tokens if self.spec.data.weigh_by == "tokens" else source.examples + 0.5) / weight

        return min(self.sources, key=progress)

    def _examples(self) -> list[Example]:
        train = self.spec.train
        if train.global_batch_size:
            return [self._furthest_behind().take() for _ in range(train.global_batch_size)]
        examples = [self._furthest_behind().take()]
        room = (train.global_batch_tokens or 0) - examples[0].size
        while (source := self._furthest_behind()).next().size <= room:
            examples.append(source.take())
            room -= examples[-1].size
        return examples

    def _metrics(self) -> dict[str, float]:
        cursors = [each.blocks.cursor for each in self.sources]
        metrics: dict[str, float] = {
            name: sum(getattr(each, name) for each in cursors) for name in ("bad_rows", "dropped_rows")
        }
        total = sum(each.tokens for each in self.sources)
        for name, source, cursor in zip(self.spec.data.source_names, self.sources, cursors, strict=True):
            if len(self.sources) > 1:
                metrics |= {f"token_share/{name}": source.tokens / total, f"epoch/{name}": cursor.epoch + 1}
            else:
                metrics["epoch"] = cursor.epoch + 1
        return metrics

    def steps(self) -> Iterator[Step]:
        self._start()
        while True:
            examples = self._examples()
            yield Step(examples, [each.state() for each in self.sources], list(self.notes), self._metrics())
            self.notes.clear()


class ReadAhead:
    """What rank 0 calls through a `Child`."""

    def __init__(self, *_: Any) -> None:
        quiet_libraries()

    def start(self, spec: str, apart: KeptApart, state: list[dict[str, Any]], steps_ahead: int) -> None:
        self.mixer = Mixer(Spec.model_validate_json(spec), apart, state)
        self.ready = queue.Queue[Step | Exception](steps_ahead)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        try:
            for step in self.mixer.steps():
                self.ready.put(step)
        except Exception as error:  # it is raised at the step that needs this data
            self.ready.put(error)

    def next(self, patience: float) -> Step | tuple[str, ...]:
        """The next step, or else what is wrong. A read may fail and be tried again for `patience` seconds."""
        waited, seen = 0.0, 0
        while True:
            try:
                found = self.ready.get(timeout=_LOOK_EVERY)
            except queue.Empty:
                readers = [each.blocks for each in self.mixer.sources]
                waits_for = next((each.waits_for for each in readers if each.waits_for), None)
                seen, before = sum(each.signs_of_life for each in readers), seen
                waited = waited + _LOOK_EVERY if waits_for and seen == before else 0
                if waited >= patience:
                    return (f"nothing could be read of {waits_for} in {duration(patience)}.",)
                continue
            if isinstance(found, Refusal):
                return (found.problem, *found.details)
            if isinstance(found, NeedsTower):
                return (f"a row has {found.kind}, which a stream cannot train.", "Use data.stream=false.")
            if isinstance(found, Exception):
                raise found
            return found
