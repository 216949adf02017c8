"""The form in which a template wants its messages, found by trying each on a made-up dialogue."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, zip_longest
from typing import Any, Literal

from launcher.data.chat.template import Chat, Rejected, Template
from launcher.data.dialogue import Call, Message
from launcher.data.media.items import MARKER, Attachment

# Words that no template holds, and that pass through escaping and changes of case.
ASKED, ANSWERED, TOLD, THOUGHT, NAME, KEY, VALUE, RESULT = (f"zq{number}xk" for number in range(8))

QUESTION, ANSWER, SYSTEM = Message("user", ASKED), Message("assistant", ANSWERED), Message("system", TOLD)
_CALL = Message("assistant", "", calls=(Call(NAME, {KEY: VALUE}),))
_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "b"}}, "required": [KEY]}
_TOOLS = [{"type": "function", "function": {"name": NAME, "description": "a", "parameters": _PARAMETERS}}]
NoContent = Literal["empty", "absent", "null"]
_NO_CONTENT: tuple[NoContent, ...] = ("empty", "absent", "null")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")


@dataclass(frozen=True)
class Form:
    """One way to spell messages for a template. `write` spells a dialogue that way."""

    in_parts: frozenset[str] = frozenset()
    """The roles whose content is a list of typed parts."""
    reasoning: str | None = None
    """The field that holds it, or `part`. With neither, it stays where the row has it."""
    arguments_as_text: bool = False
    flat_calls: bool = False
    """With no `function` around a call's name and arguments, nor around a tool's schema."""
    call_ids: bool = False
    no_content: NoContent = "empty"
    """The content of a turn that only calls."""
    calls_alone: bool = False
    """Whether it writes calls only in a turn with no text."""
    tool_role: str = "tool"

    def write(self, messages: list[Message]) -> Chat:
        chat, unanswered = [], list[dict[str, Any]]()
        for index, message in enumerate(messages):
            chat.append(written := self.message(message, index))
            if message.calls:
                unanswered = list(written["tool_calls"])
            elif message.role == "tool" and self.call_ids and unanswered:
                call = next(
                    (each for each in unanswered if each.get("id") == written.get("tool_call_id")), unanswered[0]
                )
                unanswered.remove(call)
                written.setdefault("tool_call_id", call.get("id"))
                function = call["function"] if isinstance(call.get("function"), dict) else call
                written.setdefault("name", function.get("name"))
        return chat

    def message(self, message: Message, index: int = 0) -> dict[str, Any]:
        role = self.tool_role if message.role == "tool" else message.role
        words = message.content if self.reasoning else message.inline + message.content
        content: Any = [{"type": "text", "text": words}] if message.role in self.in_parts else words
        content = _with_media(words, message.media) if message.media else content
        written = {**message.extras, "role": role, "content": content}
        if message.reasoning and self.reasoning == "part":
            written["content"] = [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": words}]
        elif message.reasoning and self.reasoning:
            written[self.reasoning] = message.reasoning
        if message.calls:
            written["tool_calls"] = [self._call(call, index * 100 + at) for at, call in enumerate(message.calls)]
            if self.calls_alone or not words:
                self._without_content(written, had_words=bool(words))
        return written

    def _without_content(self, written: dict[str, Any], had_words: bool) -> None:
        if self.no_content == "absent":
            del written["content"]
        elif self.no_content == "null":
            written["content"] = None
        elif had_words:
            written["content"] = ""

    def _call(self, call: Call | dict[str, Any], number: int) -> dict[str, Any]:
        if isinstance(call, dict):
            return call
        arguments = call.arguments
        if self.arguments_as_text and not isinstance(arguments, str):
            is_spelled = isinstance(call.as_saved, str) and call.as_saved.lstrip().startswith("{")
            arguments = call.as_saved if is_spelled else json.dumps(arguments, ensure_ascii=False, default=str)
        function = {"name": call.name, "arguments": arguments}
        written = function if self.flat_calls else {"type": "function", "function": function}
        call_id = call.id or (self.call_ids and f"c{number:08}")  # Mistral's have nine characters
        return {"id": call_id, **written} if call_id else written

    def tools(self, tools: list[dict[str, Any]] | None) -> Any:
        return [tool.get("function", tool) for tool in tools] if tools and self.flat_calls else tools


def _with_media(words: str, media: Sequence[Attachment]) -> list[dict[str, str]]:
    parts = []
    for text, attachment in zip_longest(words.split(MARKER), media):
        parts += [{"type": "text", "text": text}] if text else []
        parts += [{"type": attachment.kind}] if attachment else []
    return parts


class Dialect:
    """Finds the `Form` in which one template writes content, reasoning and tool calls."""

    def __init__(self, template: Template) -> None:
        self.template = template

    def sample(self, form: Form, messages: list[Message], as_prompt: bool = False) -> str:
        """Nothing if the template rejects it."""
        render = self.template.prompt if as_prompt else self.template.finished
        for tools in [_TOOLS] if any(each.calls for each in messages) else [None, _TOOLS]:  # some work only with tools
            with suppress(Rejected):
                return render(form.write(messages), form.tools(tools))
        return ""

    def _first(self, forms: Iterable[Form], shows: Callable[[Form], bool]) -> Form | None:
        return next(filter(shows, forms), None)

    def _with_parts(self, form: Form, *roles: str) -> list[Form]:
        return [form, replace(form, in_parts=form.in_parts | set(roles))]

    @cached_property
    def _chat(self) -> tuple[Form, list[Message]] | None:
        choices: list[tuple[str, ...]] = [(), ("user", "assistant"), ("user",), ("assistant",)]
        for opening, roles in product(([], [SYSTEM]), choices):
            for form in self._with_parts(Form(frozenset(roles)), "system")[: 1 + len(opening)]:
                if _shows(self.sample(form, [*opening, QUESTION, ANSWER]), ASKED, ANSWERED):
                    return form, opening
        return None

    @property
    def works(self) -> bool:
        """Whether it can lay out the simplest dialogue."""
        return self._chat is not None

    @property
    def opening(self) -> list[Message]:
        """What a made-up dialogue has to start with."""
        return self._chat[1] if self._chat else []

    @cached_property
    def _with_system(self) -> Form | None:
        forms = self._with_parts(self._chat[0] if self._chat else Form(), "system")
        return self._first(forms, lambda form: _shows(self.sample(form, [SYSTEM, QUESTION], True), TOLD, ASKED))

    @property
    def has_system_role(self) -> bool:
        return self._with_system is not None or bool(self.opening) or not self.works

    @cached_property
    def _plain(self) -> Form:
        return self._with_system or (self._chat[0] if self._chat else Form())

    @cached_property
    def _with_calls(self) -> Form | None:
        def shows_call(form: Form) -> bool:
            text = self.sample(form, [*self.opening, QUESTION, _CALL]).rpartition(ASKED)[2]
            return _shows(text, NAME, KEY, VALUE) and f'\\"{KEY}' not in text and f"{{'{KEY}'" not in text

        def shows_result(form: Form) -> bool:
            return _shows(self.sample(form, [*self.opening, QUESTION, _CALL, Message("tool", RESULT)], True), RESULT)

        either = False, True
        forms = [
            replace(self._plain, flat_calls=flat, no_content=content, call_ids=ids, arguments_as_text=as_text)
            for flat, content, ids, as_text in product(either, _NO_CONTENT, either, either)
        ]
        with_results = (
            each
            for form in filter(shows_call, forms)
            for role in ("tool", "ipython", "observation", "function")
            for each in self._with_parts(replace(form, tool_role=role), "tool")
        )
        form = self._first(with_results, shows_result) or self._first(forms, shows_call)
        if form is None:
            return None
        beside_text = self.sample(form, [*self.opening, QUESTION, replace(_CALL, content=ANSWERED)])
        return replace(form, calls_alone=not _shows(beside_text.rpartition(ASKED)[2], NAME, KEY, VALUE))

    @property
    def has_calls(self) -> bool:
        return self._with_calls is not None

    @property
    def framing(self) -> str:
        """What it writes around turns, and between tools' results."""
        system = [SYSTEM] if self.has_system_role else []
        two_calls, result = replace(_CALL, calls=_CALL.calls * 2), Message("tool", RESULT)
        with_results = self.sample(self.form, [*self.opening, QUESTION, two_calls, result, result], as_prompt=True)
        between = with_results.partition(RESULT)[2].partition(RESULT)[0]
        return self.sample(self.form, [*system, QUESTION, ANSWER, QUESTION], as_prompt=True) + between

    @cached_property
    def form(self) -> Form:
        form = self._with_calls or self._plain
        for place, said in product((*_REASONING_FIELDS, "part"), (ANSWER, _CALL)):
            chat = [*self.opening, QUESTION, replace(said, reasoning=THOUGHT)]
            if _shows(self.sample(replace(form, reasoning=place), chat), THOUGHT):
                return replace(form, reasoning=place)
        return form


def _shows(text: str, *words: str) -> bool:
    """As words, not inside a list of parts that was printed whole."""
    printed = [f"{name}{quote}: {quote}{word}" for word in words for name in ("text", "thinking") for quote in "'\""]
    return all(word in text for word in words) and not any(each in text for each in printed)
