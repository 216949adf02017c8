"""Rows that the model is to answer itself."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from launcher.data.chat.dialect import Form
from launcher.data.chat.special_tokens import in_strings
from launcher.data.examples import Example, Fields
from launcher.data.formats.base import RowFormat
from launcher.data.parsing import columns
from launcher.data.parsing.media import text_alone
from launcher.data.parsing.prompts import PromptReader
from launcher.data.rows import CONTINUES, OpenedSource, Row
from launcher.data.tally import Remarks
from launcher.rewards.client import tool_schemas
from launcher.spec.schema import Source

if TYPE_CHECKING:
    from torch import Tensor


def _unless_a_file(text: str) -> str:
    return "" if re.match(r"data:(image|audio)/", text) else text


def _as_text(value: Any) -> str | None:
    """A table may hold dates and decimals. The bytes of a file stay out of the cache."""
    return None if isinstance(value, bytes) else str(value)


class Prompts(RowFormat):
    """A prompt, with no token in its loss mask. Its fields are for the rewards, and none of them reaches a batch.

    They are its `messages`, whether the row has it `as_text`, any `expected` answer, and the row's other `columns`.
    """

    is_prompt_only = True

    @cached_property
    def _added(self) -> tuple[str | None, list[dict[str, Any]]]:
        """What the recipe adds to each prompt."""
        return self.spec.get("rl.system_prompt"), tool_schemas(self.spec)

    def understands(self, names: Iterable[str], source: Source) -> bool:
        return columns.match_prompts(list(names), source) is not None

    def reader(self, first: Row, source: Source, context_separator: str) -> PromptReader:
        self._reader = PromptReader(first, source, context_separator, *self._added)
        return self._reader

    def read_fields(self, row: Row, source: Source, opened: OpenedSource) -> Fields:
        asked = self._reader.asked(row, Remarks())
        others = {name: value for name, value in row.fields.items() if name not in (CONTINUES, "prompt")}
        return {
            "messages": Form().write(list(map(text_alone, asked.prompt.messages))),
            "as_text": asked.as_text,
            "expected": asked.expected,
            "columns": json.loads(json.dumps(in_strings(others, _unless_a_file), default=_as_text)),
        }

    def cache_key(self) -> list[Any]:
        return [*super().cache_key(), self._added]

    def field_tensors(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return {}

    def shown_fields(self, example: Example) -> Fields:
        expected = example.fields["expected"]
        return {} if expected is None else {"expected": expected}
