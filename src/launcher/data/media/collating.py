"""A micro-batch with images or audio: the processor's tensors, and what the model needs for each token beside them."""

import inspect
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from launcher.data.batch import Batch, collate
from launcher.data.examples import Tokens
from launcher.data.media.items import Media
from launcher.data.media.placing import spliced
from launcher.data.media.processing import Processed, Processing


def token_types(sequence: Tokens, processed: Processed, first: int) -> dict[str, Tensor]:
    """`first` is the number of its first span among those that were processed."""
    types = {name: np.zeros(len(sequence.ids), np.int64) for span in processed.spans for name in span.types}
    for media, span in zip(sequence.media, processed.spans[first:], strict=False):
        for name, values in span.types.items():
            types[name][media.start : media.end] = values
    return {name: torch.from_numpy(values) for name, values in types.items()}


def _padded(rows: Sequence[Tensor]) -> Tensor:
    width = max(map(len, rows))
    return torch.stack([functional.pad(row, (0, width - len(row))) for row in rows])


class MediaCollator:
    """Takes the place of `collate`.

    Sharded weights are gathered as each layer is called, so every rank must call each tower once in each pass. With
    `in_lockstep`, a micro-batch that lacks a medium gets one more sequence: a small made-up one, with no target.
    """

    def __init__(self, processing: Processing, model: Any, packed: bool, in_lockstep: bool = False) -> None:
        """Only the `model`'s rule for positions is used, so it needs no weights."""
        self.processing, self.packed, self.in_lockstep = processing, packed, in_lockstep
        self.rope_index: Callable[..., Any] | None = getattr(model.base_model, "get_rope_index", None)
        self.process: Callable[[tuple[Media, ...]], Processed] = processing.run

    def idle(self, sequences: Sequence[Tokens]) -> list[Tokens]:
        present = {media.kind for sequence in sequences for media in sequence.media}
        lacking = [media for kind, media in self.processing.smallest.items() if kind not in present]
        return [self.sequence_of(lacking)] if lacking and self.in_lockstep else []

    def sequence_of(self, media: Sequence[Media]) -> Tokens:
        """Each is followed by an end token."""
        ends = np.full(2 * len(media), self.processing.tokenizer.eos_token_id, np.int32)
        held = tuple(each._replace(start=2 * at, end=2 * at + 1) for at, each in enumerate(media))
        spans = [self.processing.span(each.kind, each.size) for each in media]
        return spliced(Tokens(ends, np.zeros(len(ends), np.bool_), media=held), spans)

    def _holds_its_media(self, sequence: Tokens) -> bool:
        """A rollout that shares its prompt finds them in the first of its family."""
        return not (self.packed and sequence.shared)

    def media_of(self, sequences: Sequence[Tokens]) -> tuple[Media, ...]:
        """What the processor gets for these."""
        holders = filter(self._holds_its_media, [*sequences, *self.idle(sequences)])
        return tuple(media._replace(start=0, end=0) for each in holders for media in each.media)

    def exact(self, sequences: Sequence[Tokens], processed: Processed) -> list[Tokens]:
        """Spans are foretold from sizes, and the processor has the last word."""
        spans = iter(processed.spans)
        return [
            spliced(each, list(islice(spans, len(each.media))))
            if self._holds_its_media(each)
            else each._replace(media=())
            for each in sequences
        ]

    def __call__(self, sequences: Sequence[Tokens]) -> Batch:
        if not (media := self.media_of(sequences)):
            return collate(sequences, self.packed)
        processed = self.process(media)
        whole = self.exact([*sequences, *self.idle(sequences)], processed)
        batch = collate(whole, self.packed)
        batch["target_counts"] = batch["target_counts"][: len(sequences)]  # an objective never sees the idle one
        firsts = np.cumsum([0, *(len(each.media) for each in whole)]).tolist()
        types = [token_types(each, processed, first) for each, first in zip(whole, firsts, strict=False)]
        for name in types[0]:
            rows = [own[name][shared:] for own, shared in zip(types, batch["shared"], strict=True)]
            batch["inputs"][name] = torch.cat(rows)[None] if self.packed else _padded(rows)
        if self.packed and self.rope_index:
            batch["inputs"]["position_ids"] = self.positions(whole, types, processed)
        batch["inputs"] |= processed.inputs
        return batch

    def positions(
        self, sequences: Sequence[Tokens], types: Sequence[dict[str, Tensor]], processed: Processed
    ) -> Tensor:
        """(axes, 1, tokens): each sequence's as the model numbers it alone, where an image takes rows and columns."""
        assert self.rope_index
        holders = [at for at, each in enumerate(sequences) if self._holds_its_media(each)]
        ids = [torch.from_numpy(sequences[at].ids).long() for at in holders]
        given = {"input_ids": _padded(ids), "attention_mask": _padded([torch.ones_like(each) for each in ids])}
        given |= {name: _padded([types[at][name] for at in holders]) for name in types[0]} | processed.inputs
        wanted = inspect.signature(self.rope_index).parameters
        rows = iter(self.rope_index(**{name: each for name, each in given.items() if name in wanted})[0].unbind(1))
        found = []
        for sequence in sequences:
            if self._holds_its_media(sequence):
                found.append(holder := next(rows)[:, : len(sequence.ids)])
            else:  # all that is its own is text
                found.append(holder[:, sequence.shared, None] + torch.arange(len(sequence.ids) - sequence.shared))
        return torch.cat(found, dim=1)[:, None]
