"""Rows that are tokens already. They are trained as they stand."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.dialogue import Tokenised
from launcher.data.parsing.fields import is_empty, lookup, structure
from launcher.data.rows import Dropped, Row
from launcher.errors import Refusal

IGNORED = -100
TARGET_FIELDS = ("labels", "completion_mask", "assistant_masks", "loss_mask")


def read_tokens(row: Row, fields: dict[str, str]) -> Tokenised:
    present = {part: name for part, name in fields.items() if not is_empty(lookup(row.fields, name))}
    if "input_ids" not in present:
        raise Dropped("no tokens")
    arrays = {part: _numbers(structure(lookup(row.fields, name)), row, name) for part, name in present.items()}
    ids = arrays.pop("input_ids")
    for part, array in arrays.items():
        if len(array) != len(ids):
            raise Refusal(f"{row.where}: there are {len(ids):,} input_ids, and {len(array):,} values in {part}.")
        if part != "labels" and not np.isin(array, (0, 1)).all():
            raise Refusal(f"{row.where}: {part} must hold only 0 and 1.", "Save one example a row, not packed ones.")
    labels, seen = arrays.pop("labels", ids), arrays.pop("attention_mask", np.ones_like(ids)) == 1
    loss_mask = np.logical_and.reduce([labels != IGNORED, seen, *arrays.values()])
    if (differ := np.flatnonzero(loss_mask & (labels != ids))).size:
        raise Refusal(
            f"{row.where}: at position {differ[0]}, the label is {labels[differ[0]]} and the token {ids[differ[0]]}.",
            f"A label is its own token or {IGNORED}. Do not shift the labels: training does that.",
        )
    return Tokenised(ids[seen], loss_mask[seen])


def _numbers(value: Any, row: Row, field: str) -> NDArray[np.int64]:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # a batch of one
        value = value[0]
    if not isinstance(value, list) or not all(isinstance(item, int) and abs(item) < 2**31 for item in value):
        raise Refusal(f"{row.where}: {field!r} must be a list of whole numbers, and is {str(value)[:40]!r}.")
    return np.array(value, dtype=np.int64)
