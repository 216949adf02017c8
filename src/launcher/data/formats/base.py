"""What the data, the planner and the task ask of a row format."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from launcher.data.examples import Example, Fields, Tokens
from launcher.data.parsing import columns
from launcher.data.parsing.reading import Reader
from launcher.data.rows import OpenedSource, Row
from launcher.spec.schema import Source, Spec

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.data.corpus import Corpus


class RowFormat:
    """What an objective needs of each row, from the file to the micro-batch.

    As it stands it reads one sequence and no fields. For a field of its own, override `own_columns`, `read_fields` and
    `made_up_fields`. The field is then kept in the token cache, and reaches the loss as `batch[name]`.
    """

    sequences: ClassVar[int] = 1
    """In an example. 2 is a chosen and a rejected one."""
    counts_examples: ClassVar[bool] = False
    """Whether the loss is a mean over examples, rather than over target tokens."""
    is_prompt_only: ClassVar[bool] = False
    """Whether its examples have no targets, since those are sampled in each step."""
    classes: tuple[str, ...] = ()
    """Where rows have a class, the names of a score head's outputs."""

    problem = "single_label"
    """And what a row's label turned out to be, as `classify.problem` says it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def understands(self, names: Iterable[str], source: Source) -> bool:
        """Whether these could be a row's columns. It tells a table's header from a title above it."""
        return columns.match(names, source, self.sequences == 2) is not None

    def own_columns(self, row: Row, source: Source) -> Sequence[str]:
        """Those that hold its fields. The text is looked for in the others."""
        return ()

    def read_fields(self, row: Row, source: Source, opened: OpenedSource) -> Fields:
        """Raise `Dropped` to leave the row out and have it counted, or `Refusal` to stop the launch."""
        return {}

    def reader(self, first: Row, source: Source, context_separator: str) -> Reader:
        """What finds the text in a source's rows. Neither `first` nor they have the format's own columns."""
        return Reader(first, source, self.sequences == 2, self.spec.data.train_on, context_separator)

    def declared_classes(self, first: Row, source: Source, opened: OpenedSource) -> tuple[str, ...]:
        """As the data set itself lists them."""
        return ()

    def cache_key(self) -> list[Any]:
        """All that decides what it reads: its code, and any of the recipe's keys that it heeds."""
        kinds = [kind for kind in type(self).__mro__ if issubclass(kind, RowFormat)]
        return [inspect.getsource(sys.modules[kind.__module__]) for kind in kinds]

    def survey(self, corpus: Corpus) -> None:
        """Called once all rows are read, for what depends on all of them, such as the classes."""

    def class_counts(self, corpus: Corpus) -> tuple[int, ...]:
        """The training examples of each class."""
        return ()

    def notices(self) -> Iterable[str]:
        """What the user should know of the survey."""
        return ()

    def field_tensors(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """By default a tensor for each field, with a value for each example."""
        import torch

        return {name: torch.tensor([each.fields[name] for each in examples]) for name in examples[0].fields}

    def collate(self, examples: Sequence[Example], batch: Batch) -> Batch:
        """Adds its fields and its count to the batch of these examples' sequences."""
        tensors = self.field_tensors(examples)
        if taken := tensors.keys() & batch.keys():
            raise ValueError(f"a batch has {taken.pop()!r} already, so {type(self).__name__} needs another name for it")
        count = len(examples) if self.counts_examples else batch["count"]
        return cast("Batch", {**batch, **tensors, "count": count})

    def made_up_fields(self, number: int) -> Fields:
        """Valid values, for the planner's trace and as the columns of a rehearsal's rows."""
        return {}

    def worst_case(self, loss_mask: NDArray[np.bool_]) -> Example:
        """The example that takes the most memory, of those whose sequences are as long as this mask."""
        sequence = Tokens(np.zeros(len(loss_mask), np.int32), loss_mask)
        return Example((sequence,) * self.sequences, self.made_up_fields(0))

    def shown_fields(self, example: Example) -> Fields:
        """For `launch data`."""
        return example.fields

    def shown_sequences(self, example: Example) -> dict[str, Tokens]:
        """By what each is, where there are several."""
        return dict(zip(("chosen", "rejected") if self.sequences == 2 else ("",), example.sequences, strict=True))
