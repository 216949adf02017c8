"""Rows for next-token training."""

from launcher.data.formats.base import RowFormat


class Dialogues(RowFormat):
    """One sequence and no fields: a dialogue, a prompt with its response, plain text, or tokens."""
