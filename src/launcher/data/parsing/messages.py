"""Chat messages in the spellings of OpenAI, Anthropic, Gemini, ShareGPT and data sets of their own."""

import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from launcher.data.dialogue import Message
from launcher.data.media.items import MARKER, Attachment
from launcher.data.parsing.calls import read_call
from launcher.data.parsing.fields import (
    is_empty,
    is_false,
    lookup,
    normal,
    outermost,
    pick,
    quoted,
    structure,
    text,
    without_nulls,
)
from launcher.data.parsing.media import RowMedia, medium_of_part
from launcher.data.rows import Dropped, Row
from launcher.data.tally import Notice, Remarks
from launcher.errors import Refusal
from launcher.spec.schema import Source

SPEAKERS = ("role", "from", "speaker", "author")
_CONTENTS = ("content", "value", "text", "message", "part")
_REASONINGS = ("reasoning_content", "thinking", "reasoning", "thought")
_CALLS = ("tool_calls", "function_call")
_TRAIN_FLAGS = ("weight", "loss", "train", "training", "loss_mask", "step_loss_mask")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio")
_BOOKKEEPING = ("signature", "thoughtsignature", "thought_signature", "cache_control", "annotations", "tool_use_id")
_OF_A_PART = ("type", "thought", *_BOOKKEEPING)
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
# The opening tag is often missing, as a model's prompt held it. A tag in quotes or in a sentence is only mentioned.
_UNOPENED_REASONING = re.compile(r"""(?!.*<think>)(.*?)(?:(?<![ `'"])</think>|</think>(?=\n))\s*""", re.DOTALL)


def answer(content: str, reasoning: str = "", **others: Any) -> Message:
    """An assistant's message, whose reasoning may be at the start of its content."""
    inline = "</think>" in content and (_INLINE_REASONING.match(content) or _UNOPENED_REASONING.match(content))
    if inline and reasoning.strip() in ("", inline[1].strip()):
        return Message("assistant", content[inline.end() :], inline[1].strip("\n"), inline[0], **others)
    return Message("assistant", content, reasoning if reasoning.strip() else "", **others)


@lru_cache(maxsize=256)
def _speaker_and_content(names: tuple[str, ...], role: str | None, content: str | None) -> tuple[list[str], list[str]]:
    return pick(names, role, SPEAKERS)[:1], pick(names, content, _CONTENTS)[:1]


@dataclass
class _Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    media: tuple[Attachment, ...] = ()


@dataclass
class MessageReader:
    """Turns the items in one field of a row into `Message`s."""

    source: Source
    row: Row
    field: str
    remarks: Remarks
    media: RowMedia

    def read(self, item: Any) -> list[Message]:
        """Several where tools' results are parts of a user's message."""
        if not isinstance(item, dict):
            raise self._refusal(f"{self.field!r} holds {str(item)[:40]!r}, where text or a message belongs.")
        item = without_ignored(item, self.source)
        speaker, content = _speaker_and_content(tuple(item), self.source.role_field, self.source.content_field)
        if not speaker or not (content or any(item.get(name) for name in _CALLS)):
            raise self._refusal(
                f"a message has {quoted(item)}, so it is unclear who says what.",
                "Set data.role_field and data.content_field.",
            )
        role = self._role(lookup(item, speaker[0]))
        parts = self._parts(lookup(item, content[0]) if content else None, role)
        read = [outermost(item, name) for name in (*speaker, *content)]
        extras = {name: value for name, value in item.items() if name not in read and value is not None}
        listed, names = self.media.take(extras, self.row)
        extras = {name: value for name, value in extras.items() if name not in names}
        if listed:  # a message with a list of its own
            (said,) = self.media.attach([Message(role, parts.text, media=parts.media)], listed, self.row)
            parts.text, parts.media = said.content, said.media
        if extras:
            text(json.dumps(extras, ensure_ascii=False, default=str), self.row, self.field)
        trained = self._trained(extras, role)
        if role in ("assistant", "call"):
            return [self._answer(parts, extras, trained, is_call=role == "call")]
        if parts.calls or parts.reasoning or any(extras.get(name) for name in _CALLS):
            raise self._refusal(f"a {role} message holds reasoning or a tool call, which only the assistant's can.")
        said = Message(role, parts.text, extras=extras, media=parts.media)
        return [*parts.results, said] if parts.text.strip() or not parts.results else parts.results

    def text_of(self, content: Any) -> str:
        parts = self._parts(content, "system")
        if parts.media:
            raise self._refusal(f"{self.field!r} has an image or a recording, which only a user's message can.")
        return parts.text

    def _refusal(self, problem: str, *details: str) -> Refusal:
        return Refusal(f"{self.row.where}: {problem}", *details)

    def _role(self, name: Any) -> str:
        said_by = normal(str(name))
        renamed = {normal(old): new.strip() for old, _, new in (entry.rpartition(":") for entry in self.source.roles)}
        role = renamed.get(said_by) or _ROLES.get(said_by)
        if role is None:
            raise self._refusal(f"the role {said_by[:40]!r} is unknown.", f"Map it: data.roles={said_by}:user, say.")
        return role

    def _trained(self, extras: dict[str, Any], role: str) -> bool:
        if not extras:
            return True
        marks = {name: extras.pop(name) for name in list(extras) if normal(name) in (*_TRAIN_FLAGS, "masked")}
        weights = [self._weight(name, value) for name, value in marks.items()]
        if role not in ("assistant", "call"):
            self.remarks.notices.update([Notice.NOT_ASSISTANT] if any(weights) else [])
        elif any(weight not in (0, 1) for weight in weights):
            self.remarks.notices.add(Notice.WEIGHT)
        return all(weights)

    def _weight(self, name: str, value: Any) -> float:
        try:
            weight = 0.0 if is_false(value) else 1.0 if normal(str(value)) == "true" else float(value)
        except (TypeError, ValueError, OverflowError):
            weight = -1.0
        if not weight >= 0:
            raise self._refusal(
                f"a message's {name!r} is {str(value)[:40]!r}, so it is unclear whether to train it.",
                f"Make it true, false, 1 or 0, or set data.ignore_fields={name}.",
            )
        return float(not weight) if normal(name) == "masked" else weight

    def _answer(self, parts: _Parts, extras: dict[str, Any], trained: bool, is_call: bool) -> Message:
        names = [self.source.reasoning_field] if self.source.reasoning_field else _REASONINGS
        thoughts = [text(extras.pop(name), self.row, name) for name in names if name in extras]
        reasoning = "\n\n".join(dict.fromkeys(each for each in (*thoughts, parts.reasoning) if each.strip()))
        calls = parts.calls
        for name in _CALLS:
            if not is_empty(value := structure(extras.pop(name, None))):
                calls += value if isinstance(value, list) else [value]
        if is_call and not calls:
            said = answer(parts.text, reasoning)
            spelled = structure(said.content)
            parts.text, calls = said.inline, spelled if isinstance(spelled, list) else [spelled]
        read = tuple(read_call(call, self.row, self.remarks) for call in calls)
        return answer(parts.text, reasoning, calls=read, trained=trained, extras=extras, media=parts.media)

    def _parts(self, content: Any, role: str) -> _Parts:
        if isinstance(content, str):
            return _Parts(text(content, self.row, self.field))
        items = content if isinstance(content, list) else [content]
        if role in ("tool", "call") and isinstance(content, dict | list) and not all(map(_is_bare_part, items)):
            return _Parts(text(json.dumps(content, ensure_ascii=False, default=str), self.row, self.field))
        parts = _Parts()
        for item in items:
            if isinstance(item, dict):
                self._add_part(
                    parts,
                    {name: value for name, value in without_ignored(item, self.source).items() if value is not None},
                )
            else:
                parts.text += text(item, self.row, self.field)
        return parts

    def _add_part(self, parts: _Parts, part: dict[str, Any]) -> None:
        # Gemini names no type: the part's main field tells it.
        main = next((name for name in part if normal(name) not in ("thought", *_BOOKKEEPING)), "text")
        kind = normal(str(part.get("type") or main))
        holder = next((name for name in ("text", "value", "content", kind, main) if name in part), None)
        if medium := medium_of_part(kind, part):
            parts.text += MARKER
            parts.media += (self.media.of_part(medium, part, self.row),)
            if not is_empty(part.get("text")):
                parts.text += text(part["text"], self.row, self.field)
            return
        if kind in ("tool_use", "tool_call", "function_call", "functioncall"):
            parts.calls.append(part if "type" in part and kind not in part else part.get(kind, part.get(main)))
            return
        if kind in ("function_response", "functionresponse") and isinstance(reply := part.get(main), dict):
            extras = {"name": reply["name"]} if "name" in reply else {}
            parts.results.append(Message("tool", self._parts(reply.get("response"), "tool").text, extras=extras))
            return
        if kind in ("tool_result", "tool_response"):
            holder = next((name for name in ("content", "text", "output", "result") if name in part), None)
            extras = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
            result = self._parts(holder and part[holder], "tool")
            parts.results.append(Message("tool", result.text, extras=extras, media=result.media))
        elif holder in (None, "type") or not (kind in (*_REASONINGS, *_CONTENTS, "refusal") or kind.endswith("text")):
            raise self._refusal(
                f"a message has a part of the type {kind[:40]!r} with {quoted(part)}, in which no text is found.",
                'Save it as {"type": "text", "text": …}.',
            )
        elif kind in _REASONINGS or part.get("thought") is True:
            parts.reasoning += self._parts(part[str(holder)], "assistant").text
        else:
            inner = self._parts(part[str(holder)], "user")
            parts.text, parts.media = parts.text + inner.text, parts.media + inner.media
        others = {name: value for name, value in part.items() if name != holder and normal(name) not in _OF_A_PART}
        if not self._trained(others, "assistant"):
            raise Dropped("part of a message marked not to be trained, where only whole turns can be")
        self.remarks.unused_fields.update(f"messages.content.{name}" for name, value in others.items() if value)


def _is_bare_part(item: Any) -> bool:
    """A tool's JSON may have a type and a text among other things, and then all of it is the result."""
    return is_part(item) and (
        item["type"] != "text" or all(name in (*_OF_A_PART, "text") for name in without_nulls(item))
    )


def is_part(item: Any) -> bool:
    """Whether it is a typed part of a message, rather than JSON of some other kind."""
    kind = str(item.get("type", "")) if isinstance(item, dict) else ""
    return kind.endswith(("text", "tool_result")) or kind in _MEDIA_PARTS


def without_ignored(fields: dict[str, Any], source: Source) -> dict[str, Any]:
    if not source.ignore_fields:
        return fields
    ignored = set(map(normal, source.ignore_fields))
    return {name: value for name, value in fields.items() if normal(name) not in ignored}
