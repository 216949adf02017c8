"""Rows for next-token training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from launcher.data.examples import Example
from launcher.data.formats.base import RowFormat

if TYPE_CHECKING:
    from torch import Tensor


class Dialogues(RowFormat):
    """One sequence and no fields: a dialogue, a prompt with its response, plain text, or tokens."""

    def field_tensors(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return {}  # what a step source adds to some examples is for the objective to collate
