"""From a row to the prompt that the model is to answer, and the answer that the row expects."""

from dataclasses import replace
from typing import Any, NamedTuple

from launcher.data.dialogue import Message, Unanswered
from launcher.data.parsing.columns import match_prompts
from launcher.data.parsing.fields import is_empty, quoted, structure, text
from launcher.data.parsing.media import RowMedia
from launcher.data.parsing.messages import without_ignored
from launcher.data.parsing.reading import Content, Reader, RowReader
from launcher.data.rows import Dropped, Row
from launcher.data.tally import Remarks
from launcher.errors import Refusal
from launcher.spec.schema import Source


class Asked(NamedTuple):
    """What one row asks."""

    prompt: Unanswered
    as_text: bool
    """Whether the row has it as text, and not as messages. Rewards get it back in that form."""
    expected: str | None


class _PromptRow(RowReader):
    def asked(self, default_system: str | None, tools: list[dict[str, Any]]) -> Asked:
        self._take_media(self.columns.unused(self.row.fields))
        part = "messages" if "messages" in self.fields else "prompt"
        messages = self._messages(part, None) if part == "messages" else self._prompt()
        messages = self.media.attach(messages, self.listed, self.row)
        # The answer that a dialogue ends on is the one that is expected, and the model must not see it.
        answers = []
        while messages and messages[-1].role == "assistant":
            answers.append(messages.pop().content)
        if not any(each.role == "user" and each.content.strip() for each in messages):
            raise Dropped("blank prompt")
        system = self._system().strip() and self._system()
        if messages[0].role != "system" and (system := system or default_system or ""):
            messages = [Message("system", system), *messages]
        prompt = Unanswered([replace(each, trained=False) for each in messages], tools or self._tools())
        as_text = isinstance(self._value(part), str) and not isinstance(structure(self._value(part)), list)
        return Asked(prompt, as_text, self._expected() or next(iter(answers), None))

    def _expected(self) -> str | None:
        value = self._value("expected")
        return None if is_empty(value) or isinstance(value, dict | list) else text(value, self.row, "the answer")


class PromptReader(Reader):
    """Reads a source's prompts. The rows' other fields are left to the rewards, so none counts as unused."""

    def __init__(
        self, first: Row, source: Source, context_separator: str, system: str | None, tools: list[dict[str, Any]]
    ) -> None:
        """`system` is for the rows that have none, and `tools` take the place of any that a row lists."""
        columns = match_prompts(list(first.fields), source)
        if columns is None:
            raise Refusal(
                f"{first.where}: none of the fields {quoted(first.fields)} is known to hold a prompt.",
                "Name it with data.prompt_field or data.messages_field.",
            )
        if columns.rivals:
            raise Refusal(
                f"{first.where}: any of {quoted(columns.rivals)} could be meant.",
                "Choose with data.prompt_field, and for the expected answer data.response_field.",
            )
        self.columns, self.source, self.context_separator = columns, source, context_separator
        self.system, self.tools, self.media = system, tools, RowMedia(source)

    def asked(self, row: Row, remarks: Remarks) -> Asked:
        if self.source.ignore_fields:
            row = replace(row, fields=without_ignored(row.fields, self.source))
        own = match_prompts(list(row.fields), self.source)
        columns = own if own and own.required == self.columns.required else self.columns  # it may have more parts
        settings = self.source, remarks, "last", self.context_separator, self.media
        reader = _PromptRow(row, columns, columns.fields, *settings)
        return reader.asked(self.system, self.tools)

    def read(self, row: Row, remarks: Remarks) -> Content:
        return [self.asked(row, remarks).prompt]
