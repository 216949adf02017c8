"""Rows for KTO."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from launcher.data.examples import Example, Fields
from launcher.data.formats.base import RowFormat
from launcher.data.parsing import labels
from launcher.data.parsing.reading import Reader
from launcher.data.rows import Dropped, OpenedSource, Row
from launcher.errors import Refusal
from launcher.spec.schema import Source

if TYPE_CHECKING:
    from torch import Tensor

_COLUMNS = ("label", "kto_tag")
_SPELLINGS = {"false": "false", "0": "false", "no": "false", "true": "true", "1": "true", "yes": "true"}


class Verdicts(RowFormat):
    """A dialogue whose last response is good or bad. The field `label` is true or false, and in a batch 1 or 0."""

    counts_examples = True

    def own_columns(self, row: Row, source: Source) -> Sequence[str]:
        return labels.columns(row, source, _COLUMNS)

    def read_fields(self, row: Row, source: Source, opened: OpenedSource) -> Fields:
        column, label = labels.read(row, source, _COLUMNS, wanted="true or false")
        if labels.is_placeholder(label):
            raise Dropped("no label")
        if label.lower() not in _SPELLINGS:
            raise Refusal(f"{row.where}: {column!r} must be true or false, and is {label[:40]!r}.")
        return {"label": _SPELLINGS[label.lower()]}

    def reader(self, first: Row, source: Source, context_separator: str) -> Reader:
        reader = Reader(first, source, pairs=False, train_on="last", context_separator=context_separator)
        if "text" in reader.columns.fields:
            raise Refusal(
                f"objective={self.spec.objective} needs a prompt and a response, and {source.path} is plain text."
            )
        return reader

    def field_tensors(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        import torch

        return {"labels": torch.tensor([int(each.fields["label"] == "true") for each in examples])}

    def made_up_fields(self, number: int) -> Fields:
        return {"label": "false" if number % 2 else "true"}
