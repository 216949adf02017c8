"""A row of someone's data, and where it came from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from launcher.errors import Refusal

Understands = Callable[[Iterable[str]], bool]
"""Whether field names make a known format."""

LARGEST_ROW = 2**21  # characters; a tokenizer needs some hundred bytes for each


@dataclass(frozen=True, slots=True)
class Row:
    fields: dict[str, Any]
    file: str
    line: int
    unit: str = "line"

    @property
    def where(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


def too_large(where: str) -> Refusal:
    return Refusal(
        f"{where}: this row is over {LARGEST_ROW:,} characters, the most that one row may have.",
        "Look for a quote or bracket that is never closed. A long document can go in a .txt file, of any size.",
    )
