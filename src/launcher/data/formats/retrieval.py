"""Rows for embeddings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from launcher.data.dialogue import Retrieval
from launcher.data.examples import Example, Fields, Tokens
from launcher.data.formats.base import RowFormat
from launcher.data.parsing.columns import Columns
from launcher.data.parsing.fields import MISSING, is_empty, lookup, normal, pick, quoted, structure, text
from launcher.data.parsing.reading import Content, Reader
from launcher.data.rows import Dropped, Row
from launcher.data.tally import Remarks
from launcher.errors import Refusal
from launcher.spec.schema import Source

if TYPE_CHECKING:
    from torch import Tensor

_ANCHORS = ("anchor", "query", "question")
_POSITIVES = ("positive", "pos", "document", "passage", "answer")
_NEGATIVE = re.compile(r"(hard_)?(negatives?|neg)(_?\d+)?")


def _columns(names: Sequence[str], source: Source) -> Columns | None:
    names = [name for name in names if normal(name) not in map(normal, source.ignore_fields)]
    anchor, positive = pick(names, source.anchor_field, _ANCHORS), pick(names, source.positive_field, _POSITIVES)
    negatives = [name for name in names if _NEGATIVE.fullmatch(normal(name))]
    if source.negative_field:
        negatives = pick(names, source.negative_field, ())
    if not (anchor and positive):
        return None
    optional = {f"negative {at}": name for at, name in enumerate(negatives)}
    return Columns("anchor/positive", {"anchor": anchor[0], "positive": positive[0]}, optional)


def texts_of(example: Example) -> list[Tokens]:
    """The anchor, the positive, and any negatives."""
    (whole,) = example.sequences
    spans = (slice(*ends) for ends in pairwise([0, *accumulate(example.fields["lengths"])]))
    return [Tokens(whole.ids[span], whole.loss_mask[span]) for span in spans]


class _Reader(Reader):
    def __init__(self, first: Row, source: Source) -> None:
        self.source = source
        self.columns = self._columns_of(first)
        if source.negative_field and not self.columns.optional:
            raise Refusal(f"{first.where}: data.negative_field names none of the fields {quoted(first.fields)}.")

    def _columns_of(self, row: Row) -> Columns:
        if found := _columns(list(row.fields), self.source):
            return found
        raise Refusal(
            f"{row.where}: objective=embed needs an anchor and a positive, and the row has {quoted(row.fields)}.",
            "Name them with data.anchor_field and data.positive_field.",
        )

    def _texts(self, row: Row, field: str) -> list[str]:
        value = lookup(row.fields, field)
        several = structure(value)  # a table's cell spells a list out
        is_list = isinstance(value, list) or (
            isinstance(several, list) and all(isinstance(each, str) for each in several)
        )
        texts = (text(each, row, field) for each in (several if is_list else [] if value is MISSING else [value]))
        return [each for each in texts if each.strip()]

    def read(self, row: Row, remarks: Remarks) -> Content:
        columns = self._columns_of(row)
        unused = set(columns.unused(row.fields)) - set(self.source.ignore_fields)
        remarks.unused_fields.update(name for name in unused if not is_empty(row.fields[name]))
        anchor = text(lookup(row.fields, columns.required["anchor"]), row, columns.required["anchor"])
        if not anchor.strip():
            raise Dropped("a blank anchor")
        if not (positives := self._texts(row, columns.required["positive"])):
            raise Dropped("a blank positive")
        negatives = tuple(each for field in columns.optional.values() for each in self._texts(row, field))
        return [Retrieval(anchor, each, negatives) for each in positives]


class Retrievals(RowFormat):
    """An example's texts lie end to end in one sequence. Its fields are their `lengths`, and `keys` of their words."""

    counts_examples = True

    def understands(self, names: Iterable[str], source: Source) -> bool:
        return _columns(list(names), source) is not None

    def reader(self, first: Row, source: Source, context_separator: str) -> Reader:
        return _Reader(first, source)

    def field_tensors(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        import torch

        if "gradient" not in examples[0].fields:  # it is only being embedded
            return {}
        return {name: torch.stack([each.fields[name] for each in examples]) for name in ("gradient", "step_loss")}

    def worst_case(self, loss_mask: NDArray[np.bool_]) -> Example:
        return Example((Tokens(np.zeros(len(loss_mask), np.int32), loss_mask),))

    def shown_fields(self, example: Example) -> Fields:
        return {}

    def shown_sequences(self, example: Example) -> dict[str, Tokens]:
        anchor, positive, *negatives = texts_of(example)
        return {"anchor": anchor, "positive": positive} | {
            f"negative_{at}": each for at, each in enumerate(negatives, 1)
        }
