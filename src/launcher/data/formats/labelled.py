"""Rows for classification."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from launcher.data.classes import merged_spellings
from launcher.data.examples import Example, Fields
from launcher.data.formats.base import RowFormat
from launcher.data.parsing import columns, labels
from launcher.data.parsing.fields import pick, structure
from launcher.data.parsing.media import RowMedia
from launcher.data.parsing.reading import Content, Reader
from launcher.data.rows import Dropped, OpenedSource, Row
from launcher.data.tally import Remarks
from launcher.data.targets import SCORE_NAME, SEVERAL, find_targets
from launcher.spec.schema import Source, Spec
from launcher.units import listed

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.corpus import Corpus

_COLUMNS = ("label", "class", "category", "score")
_TEXTS = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("sentence",),
)


class _WordlessReader(Reader):
    """For rows that have only an image or a recording beside their class."""

    def __init__(self, first: Row, *arguments: Any, **options: Any) -> None:
        super().__init__(self._with_text(first), *arguments, **options)

    def _with_text(self, row: Row) -> Row:
        return replace(row, fields={"text": "", **row.fields})

    def read(self, row: Row, remarks: Remarks) -> Content:
        return super().read(self._with_text(row), remarks)


def _with_usual_fields(names: Iterable[str], source: Source) -> Source:
    """For the layouts that only data for classifiers has: a lone sentence, and pairs of texts."""
    names = list(names)
    is_named = any(value for key, value in source if key.endswith("_field") and key != "label_field")
    if is_named or columns.match(names, source, pairs=False):
        return source
    for usual in _TEXTS:
        if all(found := [pick(names, None, [name]) for name in usual]):
            keys = ("text_field",) if len(usual) == 1 else ("prompt_field", "response_field")
            return source.model_copy(update={key: each[0] for key, each in zip(keys, found, strict=True)})
    return source


class Labelled(RowFormat):
    """A text, a pair of texts or a dialogue with its label. The field `label` is as the row spells it."""

    counts_examples = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.listed, self.asked = spec.chosen_objective.named_classes, spec.chosen_objective.problem
        self.kept_placeholders = labels.placeholders_among(self.listed)
        # These stand in until the data has been read.
        self.problem = "single_label" if self.asked == "auto" else self.asked
        self.classes = self.listed or ((SCORE_NAME,) if self.problem == "regression" else ("true", "false"))
        self.by_label: dict[str, Any] = {"0.5": 0.5}
        if self.problem != "regression":
            self.by_label = {
                name: [at] if self.problem == "multi_label" else at for at, name in enumerate(self.classes)
            }
        self.numbers: dict[str, int] = {}

    def understands(self, names: Iterable[str], source: Source) -> bool:
        return super().understands(names := list(names), _with_usual_fields(names, source))

    def own_columns(self, row: Row, source: Source) -> Sequence[str]:
        return labels.columns(row, source, _COLUMNS)

    def _class(self, value: Any, row: Row, column: str, opened: OpenedSource) -> str:
        label = labels.spelled(value, row, column)
        if labels.is_placeholder(label) and label.lower() not in self.kept_placeholders:
            raise Dropped(f"no label but {label!r}")
        if column in opened.classes:  # the data set numbers them
            names = opened.classes[column]
            if not (label.isdigit() and int(label) < len(names)):
                raise Dropped("no label")
            label = names[int(label)]
        return label

    def read_fields(self, row: Row, source: Source, opened: OpenedSource) -> Fields:
        column, value = labels.value_of(row, source, _COLUMNS, wanted="its class")
        if self.asked != "single_label" and isinstance(several := structure(value), list):
            return {"label": SEVERAL + json.dumps([self._class(each, row, column, opened) for each in several])}
        return {"label": self._class(value, row, column, opened)}

    def reader(self, first: Row, source: Source, context_separator: str) -> Reader:
        is_wordless = not self.understands(first.fields, source) and RowMedia(source).holders(first.fields)
        kind = _WordlessReader if is_wordless else Reader
        source = _with_usual_fields(first.fields, source)
        return kind(first, source, pairs=False, train_on="last", context_separator=context_separator)

    def declared_classes(self, first: Row, source: Source, opened: OpenedSource) -> tuple[str, ...]:
        return tuple(name for column in self.own_columns(first, source) for name in opened.classes.get(column, ()))

    def cache_key(self) -> list[Any]:
        return [*super().cache_key(), self.kept_placeholders, self.asked == "single_label"]

    def survey(self, corpus: Corpus) -> None:
        trained, evaluated = (each.field_counts("label") for each in (corpus.all_training, corpus.all_evaluation))
        targets = find_targets(self.asked, trained, evaluated, self.listed, corpus.summaries[0].named_classes)
        self.problem, self.classes, self.by_label, self.numbers = targets

    def field_tensors(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        import torch

        targets = [self.by_label[each.fields["label"]] for each in examples]
        if self.problem == "multi_label":
            targets = [[float(at in own) for at in range(len(self.classes))] for own in targets]
        return {"labels": torch.tensor(targets)}

    def made_up_fields(self, number: int) -> Fields:
        return {"label": next(islice(cycle(self.by_label), number, None))}

    def _numbers_of(self, label: str) -> list[int]:
        return list(self.by_label[label]) if self.problem == "multi_label" else [self.by_label[label]]

    def shown_fields(self, example: Example) -> Fields:
        """Its classes, however the row spells them."""
        if self.problem == "regression":
            return {"label": self.by_label[example.fields["label"]]}
        names = [self.classes[number] for number in self._numbers_of(example.fields["label"])]
        return {"label": names if self.problem == "multi_label" else names[0]}

    def class_counts(self, corpus: Corpus) -> tuple[int, ...]:
        if self.problem == "regression":
            return ()
        counts = [0] * len(self.classes)
        for label, count in corpus.train.field_counts("label").items():
            for number in self._numbers_of(label):
                counts[number] += count
        return tuple(counts)

    def notices(self) -> Iterator[str]:
        if merged := merged_spellings(self.numbers):
            yield (
                f"Spellings that count as one class: {listed(' = '.join(map(repr, each)) for each in merged)}. "
                "To keep them apart, list them in classify.labels."
            )
