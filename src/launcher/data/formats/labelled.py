"""Rows for classification."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from launcher.data.classes import merged_spellings, number_classes
from launcher.data.examples import Example, Fields
from launcher.data.formats.base import RowFormat
from launcher.data.parsing import labels
from launcher.data.parsing.media import RowMedia
from launcher.data.parsing.reading import Content, Reader
from launcher.data.rows import Dropped, OpenedSource, Row
from launcher.data.tally import Remarks
from launcher.spec.schema import Source, Spec
from launcher.units import listed

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.corpus import Corpus

_COLUMNS = ("label", "class", "category")


class _WordlessReader(Reader):
    """For rows that have only an image or a recording beside their class."""

    def __init__(self, first: Row, *arguments: Any, **options: Any) -> None:
        super().__init__(self._with_text(first), *arguments, **options)

    def _with_text(self, row: Row) -> Row:
        return replace(row, fields={"text": "", **row.fields})

    def read(self, row: Row, remarks: Remarks) -> Content:
        return super().read(self._with_text(row), remarks)


class Labelled(RowFormat):
    """A text or a dialogue with its class. The field `label` is as the row spells it, and a batch has its number."""

    counts_examples = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.listed = spec.chosen_objective.named_classes
        self.kept_placeholders = labels.placeholders_among(self.listed)
        # These stand in until the data has been read.
        self.classes = self.listed or ("true", "false")
        self.numbers = {name: number for number, name in enumerate(self.classes)}

    def own_columns(self, row: Row, source: Source) -> Sequence[str]:
        return labels.columns(row, source, _COLUMNS)

    def read_fields(self, row: Row, source: Source, opened: OpenedSource) -> Fields:
        column, label = labels.read(row, source, _COLUMNS, wanted="its class")
        if labels.is_placeholder(label) and label.lower() not in self.kept_placeholders:
            raise Dropped(f"no label but {label!r}")
        if column in opened.classes:  # the data set numbers them
            names = opened.classes[column]
            if not (label.isdigit() and int(label) < len(names)):
                raise Dropped("no label")
            label = names[int(label)]
        return {"label": label}

    def reader(self, first: Row, source: Source, context_separator: str) -> Reader:
        is_wordless = not self.understands(first.fields, source) and RowMedia(source).holders(first.fields)
        kind = _WordlessReader if is_wordless else Reader
        return kind(first, source, pairs=False, train_on="last", context_separator=context_separator)

    def declared_classes(self, first: Row, source: Source, opened: OpenedSource) -> tuple[str, ...]:
        return tuple(name for column in self.own_columns(first, source) for name in opened.classes.get(column, ()))

    def cache_key(self) -> list[Any]:
        return [*super().cache_key(), self.kept_placeholders]

    def survey(self, corpus: Corpus) -> None:
        trained, evaluated = (each.field_counts("label") for each in (corpus.all_training, corpus.all_evaluation))
        self.classes, self.numbers = number_classes(trained, evaluated, self.listed, corpus.summaries[0].named_classes)

    def field_tensors(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        import torch

        return {"labels": torch.tensor([self.numbers[each.fields["label"]] for each in examples])}

    def made_up_fields(self, number: int) -> Fields:
        return {"label": self.classes[number % len(self.classes)]}

    def shown_fields(self, example: Example) -> Fields:
        """Its class, however the row spells that."""
        return {"label": self.classes[self.numbers[example.fields["label"]]]}

    def class_counts(self, corpus: Corpus) -> tuple[int, ...]:
        counts = [0] * len(self.classes)
        for label, count in corpus.train.field_counts("label").items():
            counts[self.numbers[label]] += count
        return tuple(counts)

    def notices(self) -> Iterator[str]:
        if merged := merged_spellings(self.numbers):
            yield (
                f"Spellings that count as one class: {listed(' = '.join(map(repr, each)) for each in merged)}. "
                "To keep them apart, list them in classify.labels."
            )
