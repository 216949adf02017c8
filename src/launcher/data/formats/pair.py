"""Rows for preference tuning."""

from launcher.data.formats.base import RowFormat


class Pairs(RowFormat):
    """A chosen and a rejected response to one prompt. The loss is a mean over the pairs."""

    sequences = 2
    counts_examples = True
