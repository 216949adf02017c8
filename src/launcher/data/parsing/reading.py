"""From a row and its format to what the row says."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.data.dialogue import Continuation, Dialogue, Document, Message, Retrieval, Tokenised, Unanswered
from launcher.data.parsing.columns import Columns, detect, for_later_row
from launcher.data.parsing.fields import (
    MISSING,
    is_empty,
    is_false,
    lookup,
    outermost,
    pick,
    quoted,
    structure,
    text,
    without_nulls,
)
from launcher.data.parsing.media import Listed, RowMedia
from launcher.data.parsing.messages import SPEAKERS, MessageReader, answer, is_part, without_ignored
from launcher.data.parsing.repeats import joined, without_prompt
from launcher.data.parsing.tokenised import read_tokens
from launcher.data.parsing.transcripts import NOTHING_SHARED, split_texts, split_turns, turns_of
from launcher.data.rows import CONTINUES, LARGEST_ROW, Dropped, Row, too_large
from launcher.data.tally import Notice, Remarks
from launcher.errors import Refusal
from launcher.spec.schema import Source

Content = list[Document] | list[Tokenised] | list[Dialogue] | list[Continuation] | list[Unanswered] | list[Retrieval]
"""One of them, or the chosen and the rejected dialogue."""

_SPELLED_MESSAGES = re.compile(
    r"""\s*\[\s*\{.*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.DOTALL
)
_MOST_SHAPES = 1000


class Reader:
    """Reads what the rows of one source say. The first row decides the main columns, which every later one needs."""

    def __init__(self, first: Row, source: Source, pairs: bool, train_on: str, context_separator: str) -> None:
        self.columns = detect(first, source, pairs)
        self.source, self.pairs, self.train_on, self.context_separator = source, pairs, train_on, context_separator
        self._shapes: dict[tuple[str, ...], tuple[Columns, list[str]]] = {}
        self.media = RowMedia(source)

    def read(self, row: Row, remarks: Remarks) -> Content:
        if self.source.ignore_fields:
            row = replace(row, fields=without_ignored(row.fields, self.source))
        if (names := tuple(row.fields)) not in self._shapes:
            if len(self._shapes) > _MOST_SHAPES:
                self._shapes.clear()
            columns = for_later_row(self.columns, list(names), self.source, self.pairs)
            self._shapes[names] = columns, columns.unused(names)
        columns, unused = self._shapes[names]
        remarks.unused_fields.update(name for name in unused if not is_empty(row.fields[name]))
        settings = self.source, remarks, self.train_on, self.context_separator, self.media
        return RowReader(row, columns, columns.fields, *settings).read(unused)


@dataclass
class RowReader:
    """Reads one row, whose `columns` are known."""

    row: Row
    columns: Columns
    fields: dict[str, str]
    source: Source
    remarks: Remarks
    train_on: str
    context_separator: str
    media: RowMedia
    listed: Listed = field(default_factory=dict)

    def read(self, unused: list[str]) -> Content:
        if "text" in self.fields:
            self._take_media(unused, drops=False)
            return self._plain_text()
        if "input_ids" in self.fields:
            self._value("input_ids")
            return [read_tokens(self.row, self.fields)]
        self._take_media(unused)
        if is_false(label := self._value("label")):
            raise Dropped(f"a false {self.fields['label']}, which marks a bad answer")
        if str(label).strip() in ("0", "0.0"):  # it may as well number a class
            self.remarks.notices.add(Notice.LABEL_ZERO)
        elif not is_empty(label) and str(label).strip().lower() != "true":
            self._leave_unused("label")
        if not is_empty(self._value("unpreferred")):
            self.remarks.notices.add(Notice.REJECTED)
        if "messages" in self.fields:
            return [self._chat()]
        prompt = self._prompt()
        if not prompt and isinstance(structure(self._value("chosen" if "chosen" in self.fields else "response")), str):
            return self._from_whole_texts()
        if "rejected" not in self.fields:
            return [self._answered(prompt, "response", whole=True)]
        chosen, rejected = (self._answered(prompt, part, whole=False) for part in ("chosen", "rejected"))
        if chosen == rejected:
            raise Dropped("chosen equals rejected")
        return [chosen, rejected]

    def _take_media(self, unused: list[str], drops: bool = True) -> None:
        self.listed, names = self.media.take({name: self.row.fields[name] for name in unused}, self.row, drops)
        self.remarks.unused_fields -= set(names)

    def _plain_text(self) -> Content:
        """Beside an image or a recording, it is the caption or the transcript. For a score, it is the question."""
        words = self._text("text")
        if self.listed and self.media.is_scored:
            return [Unanswered(self.media.attach([Message("user", words)], self.listed, self.row))]
        if not words.strip():
            raise Dropped("blank text")
        if self.listed:
            return [self._dialogue([Message("user", ""), answer(words, trained=True)])]
        return [Document(words, self.row.fields.get(CONTINUES, False))]

    def _from_whole_texts(self) -> Content:
        is_pair = "rejected" in self.fields
        chosen, rejected = map(self._text, ("chosen", "rejected") if is_pair else ("response", "unpreferred"))
        chosen_turns, rejected_turns = turns_of(chosen), turns_of(rejected)
        if chosen_turns and not is_pair:
            return [self._dialogue(chosen_turns)]
        if chosen_turns and rejected_turns:
            return [self._dialogue(side) for side in split_turns(chosen_turns, rejected_turns)]
        if not (chosen.strip() and rejected.strip()):
            raise Dropped("blank response" if is_pair else NOTHING_SHARED)
        if self.listed:
            raise Dropped("no prompt to hold its image or recording")
        self.remarks.notices.add(Notice.SHARED_START)
        return split_texts(chosen, rejected)[: 1 + is_pair]

    def _leave_unused(self, part: str) -> None:
        self.remarks.unused_fields.add(outermost(self.row.fields, self.fields[part]))

    def _value(self, part: str) -> Any:
        value = lookup(self.row.fields, self.fields[part]) if part in self.fields else MISSING
        if value is MISSING and part in self.columns.required:
            raise Refusal(
                f"{self.row.where}: this row has no field {self.fields[part]!r}. It has {quoted(self.row.fields)}.",
                "Mend or remove it. Files with different formats go in separate entries of data.sources.",
            )
        return None if value is MISSING else value

    def _text(self, part: str) -> str:
        return text(self._value(part), self.row, self.fields[part]) if part in self.fields else ""

    def _chat(self) -> Dialogue:
        messages = self._messages("messages", None)
        if not is_empty(self._value("completion")):
            # Beside a finished dialogue, an `answer` or a `solution` is a note on it.
            is_finished = messages and messages[-1].role == "assistant"
            if not is_finished or (self.fields["completion"] == "completion" and self._adds_to(messages[-1])):
                if self.fields["completion"] != "completion":
                    self.remarks.notices.add(Notice.COMPLETED)
                return self._answered(messages, "completion", whole=True)
            self._leave_unused("completion")
        return self._dialogue(messages)

    def _adds_to(self, last: Message) -> bool:
        completion = self._messages("completion", "assistant")
        return bool(completion) and completion[-1].content.strip() not in last.content

    def _prompt(self) -> list[Message]:
        if "prompt" not in self.fields:
            return []
        messages = self._messages("prompt", "user")
        if (context := self._text("context")).strip():
            asked = messages.pop() if messages and messages[-1].role == "user" else Message("user", "")
            content = self.context_separator.join(filter(None, (asked.content, context)))
            messages.append(replace(asked, content=content))
        if not messages and not self.listed:
            raise Dropped("blank prompt")
        return self._history() + (messages or [Message("user", "")])

    def _history(self) -> list[Message]:
        if is_empty(history := structure(self._value("history"))):
            return []
        if isinstance(history, list) and all(isinstance(turn, dict) for turn in history):
            return self._messages("history", None)
        if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise Refusal(f"{self.row.where}: history must be a list of [prompt, response] pairs, or of messages.")
        pairs = ([text(said, self.row, "history") for said in turn] for turn in history)
        return [message for asked, replied in pairs for message in (Message("user", asked), answer(replied))]

    def _answered(self, prompt: list[Message], part: str, whole: bool) -> Dialogue:
        reply = self._messages(part, "assistant")
        if len(reply) == 1 and prompt and isinstance(self._value(part), str):
            reply = self._without_repeated_prompt(prompt[-1].content, reply[0], part)
        if not reply:
            raise Dropped("blank response")
        messages = joined(prompt, self._with_reasoning(reply), self.remarks.notices, last_only=not whole)
        if self.train_on == "history" and whole:
            before, own = messages[: -len(reply)], messages[-len(reply) :]
            messages = [*(replace(each, trained=each.role == "assistant") for each in before), *own]
        return self._dialogue(messages)

    def _without_repeated_prompt(self, asked: str, reply: Message, part: str) -> list[Message]:
        """One response may well quote its prompt. Where both of a pair start with it, they are whole texts."""
        if (rest := without_prompt(asked, reply.content)) is None:
            return [reply]
        other = self._value({"chosen": "rejected", "rejected": "chosen"}.get(part, "unpreferred"))
        if not isinstance(other, str) or without_prompt(asked, other) is None:
            self.remarks.notices.add(Notice.PROMPT_QUOTED)
            return [reply]
        self.remarks.notices.add(Notice.PROMPT_REPEATED)
        return [answer(rest, trained=True)] if rest else []

    def _with_reasoning(self, reply: list[Message]) -> list[Message]:
        """A reasoning field beside the response belongs to its one answer."""
        if not (reasoning := self._text("reasoning")).strip():
            return reply
        answers = [message for message in reply if message.role == "assistant"]
        if len(answers) == 1 and not answers[0].reasoning:
            return [replace(each, reasoning=reasoning, inline="") if each is answers[0] else each for each in reply]
        if all(message.reasoning.strip() != reasoning.strip() for message in answers):
            self._leave_unused("reasoning")
        return reply

    def _dialogue(self, messages: list[Message]) -> Dialogue:
        messages = self.media.attach(messages, self.listed, self.row)
        answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
        if not answers:
            raise Dropped("no assistant turn")
        if not (trained := [index for index in answers if messages[index].trained]):
            raise Dropped("every turn marked not to be trained")
        if trained[-1] < len(messages) - 1:
            self.remarks.notices.add(Notice.TRAILING)
            messages = messages[: trained[-1] + 1]
        if any(each.role == "assistant" and not each.content.strip() and not each.calls for each in messages):
            raise Dropped("blank response")
        if any(each.role == "user" and not each.content.strip() for each in messages):
            self.remarks.notices.add(Notice.BLANK)
        if any(each.inline and "<think>" not in each.inline for each in messages):
            self.remarks.notices.add(Notice.REASONING_UNOPENED)
        if sum(len(each.content) + len(each.reasoning) for each in messages) > LARGEST_ROW:
            raise too_large(self.row.where)
        # Where every token is trained, the example is the last turn and its prompt.
        if self.train_on in ("last", "all"):
            messages = [*(replace(each, trained=False) for each in messages[:-1]), messages[-1]]
        if (system := self._system()).strip():
            if messages[0].role != "system":
                messages = [Message("system", system), *messages]
            elif messages[0].content.strip() != system.strip():
                self.remarks.notices.add(Notice.SYSTEM_TWICE)
        return Dialogue(messages, self._tools())

    def _system(self) -> str:
        if isinstance(parts := self._value("system"), list) and all(map(is_part, parts)):
            return MessageReader(self.source, self.row, self.fields["system"], self.remarks, self.media).text_of(parts)
        return self._text("system")

    def _tools(self) -> list[dict[str, Any]] | None:
        if is_empty(tools := structure(self._value("tools"))):
            return None
        tools = [structure(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        if self.fields["tools"] == "functions" and all(isinstance(tool, str) and "{" not in tool for tool in tools):
            self._leave_unused("tools")  # as in a data set of code, where they are names
            return None
        text(json.dumps(tools, ensure_ascii=False, default=str), self.row, self.fields["tools"])
        if not all(isinstance(tool, dict) for tool in tools):
            raise Refusal(
                f"{self.row.where}: {self.fields['tools']!r} must be a JSON list of tool schemas.",
                f"To leave it out, set data.ignore_fields={self.fields['tools']}.",
            )
        return [_as_servers_give_it(without_nulls(tool) if self.row.typed else tool) for tool in tools]

    def _messages(self, part: str, role_of_text: str | None) -> list[Message]:
        value, field = self._value(part), self.fields[part]
        if isinstance(value, str):
            value = self._from_cell(value, field, role_of_text)
        reader = MessageReader(self.source, self.row, field, self.remarks, self.media)
        items = value if isinstance(value, list) else [value]
        if role_of_text and items and all(is_part(item) for item in items):
            items = [{self.source.role_field or "role": role_of_text, self.source.content_field or "content": items}]
        if (role_of_text is None and isinstance(value, list)) or any(map(self._is_message, items)):
            messages = [message for item in items for message in reader.read(item)]
            if self.train_on == "all" and any(each.role == "assistant" and not each.trained for each in messages):
                raise Refusal(
                    f"{self.row.where}: a turn is marked not to be trained, and data.train_on=all would train it.",
                    "Set data.train_on=responses, or name the mark in data.ignore_fields.",
                )
            return messages
        if not (words := text(value, self.row, field)).strip():
            return []
        if role_of_text is None:
            raise Refusal(f"{self.row.where}: {field!r} must be a list of messages, and is {words[:40]!r}.")
        return [Message("user", words) if role_of_text == "user" else answer(words, trained=True)]

    def _is_message(self, item: Any) -> bool:
        return isinstance(item, dict) and bool(pick(item, self.source.role_field, SPEAKERS))

    def _from_cell(self, cell: str, field: str, role_of_text: str | None) -> Any:
        """The messages that a table's cell spells out, if it does."""
        if role_of_text is None:
            return structure(cell)
        if not (_SPELLED_MESSAGES.match(cell) and re.search(r"\}[\s,]*\]\s*$", cell[-100:])):
            return cell
        if isinstance(value := structure(cell), str):
            if _goes_on_after_json(cell):
                return cell
            raise Refusal(
                f"{self.row.where}: {field!r} starts like a list of messages, and is not valid JSON.",
                "Save such cells with json.dumps, or the table as JSON Lines.",
            )
        if not all(map(self._is_message, value)):
            return cell
        prompt = self._value("prompt")
        # A plain prompt may well ask for a dialogue in JSON. A response that is the whole dialogue repeats the prompt.
        is_plain = role_of_text == "assistant" and isinstance(prompt, str) and not _SPELLED_MESSAGES.match(prompt)
        if is_plain and not any(prompt in item.values() for item in value):
            self.remarks.notices.add(Notice.SPELLED_MESSAGES)
            return cell
        return value


def _goes_on_after_json(cell: str) -> bool:
    try:
        return json.JSONDecoder().raw_decode(cell.strip())[1] < len(cell.strip())
    except (ValueError, RecursionError):
        return False


def _as_servers_give_it(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool:
        return tool
    renamed = {"parameters" if name == "input_schema" else name: value for name, value in tool.items()}
    return {"type": "function", "function": {name: value for name, value in renamed.items() if name != "type"}}
