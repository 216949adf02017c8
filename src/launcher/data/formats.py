"""Which fields of a row are trained on: text, a dialogue, or a pair of dialogues."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from launcher.data.json_rows import Number
from launcher.data.rows import LARGEST_ROW, Row, too_large
from launcher.data.sources import CONTINUES
from launcher.errors import Refusal
from launcher.spec.schema import Source

Message = dict[str, Any]

_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "user", "human")
_RESPONSES = ("response", "completion", "output", "answer", "solution", "target", "assistant")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_MESSAGES = ("messages", "conversations", "conversation", "utterances", "dialogue", "dialog", "turns", "chat")
_TEXTS = ("text", "content", "document")
_SPEAKERS = ("role", "from", "speaker", "author")
_CONTENTS = ("content", "value", "text", "message")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}


@dataclass(frozen=True)
class Document:
    text: str
    continues: bool = False


@dataclass(frozen=True)
class Dialogue:
    messages: list[Message]
    tools: Any = None
    first_trained: int = 0
    """Assistant turns before this message are part of the prompt."""


class Dropped(Exception):
    """A row with nothing to train on. It is counted under this reason."""


@lru_cache(maxsize=1024)
def _normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff").strip().lower())


def _pick(names: Iterable[str], given: str | None, usual: Sequence[str]) -> list[str]:
    """The fields that could be meant, best first, whatever their case and spacing."""
    names = list(names)
    if given in names:
        return [str(given)]
    wanted = [_normal(given)] if given else [form for name in usual for form in (name, name + "s")]
    return [name for form in wanted for name in names if _normal(name) == form]


@dataclass(frozen=True)
class Format:
    name: str
    fields: dict[str, str]
    """From each part, such as `prompt`, to the field that holds it."""
    source: Source
    rivals: tuple[str, ...] = ()
    """Fields that could equally be the prompt or the response."""

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.fields.values())})"

    def read(self, row: Row) -> list[Document] | list[Dialogue]:
        """One text or dialogue, or the chosen and the rejected dialogue."""
        if "text" in self.fields:
            text = _text(self._value(row, "text"), row, self.fields["text"])
            if not text.strip():
                raise Dropped("blank text")
            return [Document(text, row.fields.get(CONTINUES, False))]
        if "messages" in self.fields:
            return [self._dialogue(row, self._messages(row, "messages", None), 0)]
        prompt = self._prompt(row)
        if "rejected" not in self.fields:
            return [self._answered(row, prompt, "response", whole=True)]
        chosen, rejected = (self._answered(row, prompt, part, whole=False) for part in ("chosen", "rejected"))
        if chosen == rejected:
            raise Dropped("chosen equals rejected")
        return [chosen, rejected]

    def _value(self, row: Row, part: str, required: bool = True) -> Any:
        if (field := self.fields.get(part)) in row.fields:
            return row.fields[field]
        if found := field and _pick(row.fields, field, ()):
            return row.fields[found[0]]
        if required:
            raise Refusal(
                f"{row.where}: this row has no field {field!r}, as the first row does. It has {_listed(row.fields)}.",
                "Mend or remove it. Files with different formats go in separate entries of data.sources.",
            )
        return None

    def _prompt(self, row: Row) -> list[Message]:
        if "prompt" not in self.fields:
            return []
        messages = self._messages(row, "prompt", "user")
        if (context := _text(self._value(row, "context", False), row, "context")).strip():
            before = messages.pop()["content"] + "\n\n" if messages else ""
            messages.append({"role": "user", "content": before + context})
        if not messages:
            raise Dropped("blank prompt")
        history = self._value(row, "history", False) or []
        if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise Refusal(f"{row.where}: history must be a list of [prompt, response] pairs.")
        earlier = [
            {"role": role, "content": _text(said, row, "history")}
            for turn in history
            for role, said in zip(("user", "assistant"), turn, strict=True)
        ]
        return earlier + messages

    def _answered(self, row: Row, prompt: list[Message], part: str, whole: bool) -> Dialogue:
        if not prompt and isinstance(self._value(row, part), str) and not _json_list(self._value(row, part)):
            raise Refusal(f"{row.where}: {self.fields[part]!r} is plain text with no prompt.", "Set data.prompt_field.")
        answer = self._messages(row, part, "assistant")
        if not answer:
            raise Dropped("blank response")
        if any(message["role"] == "user" for message in answer[:2]):  # it repeats the prompt
            return self._dialogue(row, answer, 0 if whole else len(answer) - 1)
        return self._dialogue(row, prompt + answer, len(prompt))

    def _dialogue(self, row: Row, messages: list[Message], first_trained: int) -> Dialogue:
        while messages and messages[-1]["role"] != "assistant":
            messages.pop()
        if not messages:
            raise Dropped("no assistant turn")
        if any(m["role"] == "assistant" and not m["content"].strip() and not m.get("tool_calls") for m in messages):
            raise Dropped("blank response")
        if sum(len(message["content"]) for message in messages) > LARGEST_ROW:
            raise too_large(row.where)
        system = _text(self._value(row, "system", False), row, "system")
        if system.strip() and messages[0]["role"] != "system":
            messages, first_trained = [{"role": "system", "content": system}, *messages], first_trained + 1
        tools = self._value(row, "tools", False)
        if isinstance(tools, str):
            tools = tools.strip() and _json_list(tools)
            if tools is None:
                raise Refusal(f"{row.where}: {self.fields['tools']!r} must be a JSON list of tool schemas.")
        return Dialogue(messages, tools or None, first_trained)

    def _messages(self, row: Row, part: str, role_of_text: str | None) -> list[Message]:
        value, field = self._value(row, part), self.fields[part]
        if isinstance(value, str) and (role_of_text is None or "prompt" not in self.fields):
            value = _json_list(value) or value  # a table's cell
        if isinstance(value, dict) and _pick(value, self.source.role_field, _SPEAKERS):
            value = [value]
        if isinstance(value, list):
            return [self._message(item, row, field) for item in value]
        text = _text(value, row, field)
        if text.strip() and role_of_text is None:
            raise Refusal(f"{row.where}: {field!r} must be a list of messages, and is {text[:40]!r}.")
        return [{"role": role_of_text, "content": text}] if text.strip() else []

    def _message(self, item: Any, row: Row, field: str) -> Message:
        if not isinstance(item, dict):
            raise Refusal(f"{row.where}: {field!r} holds {str(item)[:40]!r}, where text or a message belongs.")
        speaker = _pick(item, self.source.role_field, _SPEAKERS)
        content = _pick(item, self.source.content_field, _CONTENTS)
        if not speaker or not (content or item.get("tool_calls")):
            raise Refusal(
                f"{row.where}: a message has {_listed(item)}, so it is unclear who says what.",
                "Set data.role_field and data.content_field.",
            )
        said_by = _normal(str(item[speaker[0]]))
        renamed = {
            _normal(name): role.strip() for name, _, role in (entry.rpartition(":") for entry in self.source.roles)
        }
        role = renamed.get(said_by) or _ROLES.get(said_by)
        if role is None:
            raise Refusal(f"{row.where}: the role {said_by!r} is unknown.", f"Map it: data.roles={said_by}:user, say.")
        said = item[content[0]] if content else None
        if isinstance(said, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in said):
            said = "".join(_text(part.get("text"), row, field) for part in said)
        extras = {
            name: value for name, value in item.items() if name not in (speaker[0], *content[:1]) and value is not None
        }
        return {**extras, "role": role, "content": _text(said, row, field)}


def _json_list(text: str) -> list[Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, list) else None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "no fields"


def _text(value: Any, row: Row, field: str) -> str:
    if isinstance(value, str):
        if len(value) > LARGEST_ROW:
            raise too_large(row.where)
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise Refusal(f"{row.where}: {field!r} holds half of a UTF-16 character.", "Mend or remove that row.")
        return value
    if isinstance(value, Number):
        return value.text
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    raise Refusal(f"{row.where}: {field!r} must be text, and is a {type(value).__name__}.", "Save it as a string.")


def match(names: Iterable[str], source: Source, pairs: bool) -> Format | None:
    """The format that these field names make, if any. `pairs` asks for chosen and rejected responses."""
    names = list(names)

    def first(**parts: list[str]) -> dict[str, str]:
        return {part: found[0] for part, found in parts.items() if found}

    chosen = _pick(names, source.chosen_field, ["chosen", "preferred"])
    rejected = _pick(names, source.rejected_field, ["rejected"])
    messages = _pick(names, source.messages_field, _MESSAGES)
    texts = _pick(names, source.text_field, _TEXTS)
    responses = _pick(names, source.response_field, _RESPONSES)
    prompts = [name for name in _pick(names, source.prompt_field, _PROMPTS) if name not in responses[:1]]
    extras = first(system=_pick(names, None, _SYSTEMS), tools=_pick(names, None, ["tools"]))
    if prompts and not source.prompt_field:
        contexts = [name for name in _pick(names, None, _CONTEXTS) if name != prompts[0]]
        extras |= first(context=contexts, history=_pick(names, None, ["history"]))
        prompts = [name for name in prompts if name not in contexts[:1]]
    if source.prompt_field and not prompts:
        return None
    named = source.prompt_field or source.response_field or source.chosen_field

    if pairs:
        fields = first(prompt=prompts or messages, chosen=chosen, rejected=rejected)
        return Format("chosen/rejected", fields | extras, source) if chosen and rejected else None
    if source.text_field:
        return Format("text", first(text=texts), source) if texts else None
    if messages and not named:
        kept = {part: field for part, field in extras.items() if part in ("system", "tools")}
        return Format("chat", first(messages=messages) | kept, source)
    if source.messages_field:
        return None
    if prompts and responses and not source.chosen_field:
        name = "Alpaca" if _normal(prompts[0]) == "instruction" else "prompt/response"
        rivals = [name for found in (prompts, responses) if len(found) > 1 for name in found]
        return Format(name, first(prompt=prompts, response=responses) | extras, source, tuple(rivals))
    if chosen and not source.response_field:
        return Format("chosen responses", first(prompt=prompts, response=chosen) | extras, source)
    return Format("text", first(text=texts), source) if texts and not named else None


def detect(row: Row, source: Source, pairs: bool) -> Format:
    found = match(row.fields, source, pairs)
    if found and found.rivals:
        raise Refusal(
            f"{row.where}: any of {_listed(found.rivals)} could be meant.",
            "Choose with data.prompt_field and data.response_field.",
        )
    if found:
        return found
    named = [f"data.{key}={value}" for key, value in source if key.endswith("_field") and value]
    wanted = f"do not match {' '.join(named)}" if named else f"make no {'preference' if pairs else 'known'} format"
    raise Refusal(
        f"{row.where}: the fields {_listed(row.fields)} {wanted}.",
        "Name them with data.prompt_field, data.chosen_field and data.rejected_field."
        if pairs
        else "Name them with data.prompt_field and data.response_field, or data.messages_field, or data.text_field.",
    )
