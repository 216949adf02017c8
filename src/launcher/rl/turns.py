"""Between a rollout's tokens and its messages: what a sampled turn says, and the tokens that follow it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from launcher.data.chat.dialect import ANSWER, ANSWERED, KEY, NAME, QUESTION, VALUE
from launcher.data.chat.layout import Templated
from launcher.data.chat.template import Rejected
from launcher.data.dialogue import Call, Message, Unanswered
from launcher.data.encode import Encoder
from launcher.data.examples import Tokens
from launcher.data.media.placing import spliced
from launcher.errors import Refusal
from launcher.models.tokenizer import stop_tokens
from launcher.rewards.messages import Chat
from launcher.spec.schema import Spec

_CALLING = Message("assistant", "", calls=(Call(NAME, {KEY: VALUE}),))


def _as_message(written: dict[str, Any]) -> Message:
    extras = {name: value for name, value in written.items() if name not in ("role", "content", "tool_calls")}
    return Message(written["role"], written["content"], calls=tuple(written.get("tool_calls", ())), extras=extras)


def _json_calls(text: str) -> Iterator[dict[str, Any]]:
    decoder, at = json.JSONDecoder(), text.find("{")
    while at >= 0:
        try:
            found, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            return  # the rest of a broken call is not searched for others
        arguments = found.get("arguments", found.get("parameters"))
        if isinstance(found.get("name"), str) and isinstance(arguments, dict):
            yield {"name": found["name"], "arguments": arguments}
        at = text.find("{", end)


class Turns:
    """Making it refuses a chat template with which the model's tool calls could not be read."""

    def __init__(self, spec: Spec, tokenizer: Any, tools: list[dict[str, Any]]) -> None:
        stops = stop_tokens(spec.model, tokenizer)
        self.tokenizer, self.tools, self.encoder = tokenizer, tools, Encoder(tokenizer, spec, stops)
        self.chat = self.encoder.chat if isinstance(self.encoder.chat, Templated) else None
        # The template's own end of a turn counts too, where the model's settings do not name it.
        self.stop_ids: list[int] = tokenizer.convert_tokens_to_ids(
            list(self.chat.endings.stops if self.chat else stops)
        )
        self.opener = ""
        """What the template writes before a call's JSON."""
        if tools:
            self._check_calls(spec)

    def _check_calls(self, spec: Spec) -> None:
        fix = "Use a model that was made for tools, or give its template with model.chat_template."
        if not (self.chat and self.chat.dialect.has_calls):
            raise Refusal(f"the chat template of {spec.model.name} has no way to write a tool call.", fix)
        written = self._render([QUESTION, _CALLING], as_prompt=False).rpartition(QUESTION.content)[2]
        asking = self._render([QUESTION], as_prompt=True).rpartition(QUESTION.content)[2]
        turn = written.removeprefix(asking).rpartition("</think>")[2]
        self.opener = re.split(r"\[?\s*\{", turn)[0].strip().rpartition("\n")[2]
        ids = self.encoder.tokeniser.text(turn)
        end = next((at + 1 for at, token in enumerate(ids) if token in self.stop_ids), len(ids))
        if self.calls(self.encoder.prompt_of(Unanswered([QUESTION], self.tools)), ids[:end]) != [
            {"name": NAME, "arguments": {KEY: VALUE}}
        ]:
            raise Refusal(
                f"the tool calls of {spec.model.name} cannot be read: they are not JSON, and its tokenizer has no "
                "response_template.",
                fix,
            )

    def _render(self, messages: list[Message], as_prompt: bool) -> str:
        assert self.chat
        dialect, template = self.chat.dialect, self.chat.template
        render = template.prompt if as_prompt else template.finished
        try:
            return render(dialect.form.write([*dialect.opening, *messages]), dialect.form.tools(self.tools or None))
        except Rejected as rejection:
            raise Refusal(f"the chat template does not take a rollout's next turn: {rejection}") from None

    def prompt(self, messages: Chat) -> list[int]:
        return self.encoder.prompt_of(Unanswered(list(map(_as_message, messages)), self.tools or None))

    def exact(self, prompt: Tokens) -> Tokens:
        """With the tokens that the processor gives its images, in place of those foretold from their sizes."""
        processing = self.encoder.processing
        return spliced(prompt, processing.run(prompt.media).spans) if processing and prompt.media else prompt

    def text(self, ids: list[int]) -> str:
        """As rewards get it, with no special tokens."""
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def calls(self, before: list[int], ids: list[int]) -> list[dict[str, Any]]:
        """Those in a sampled turn. One that is malformed is no call, and its turn is then the rollout's last."""
        if not self.tools:
            return []
        if getattr(self.tokenizer, "response_template", None):
            try:
                parsed = self.tokenizer.parse_response(ids, prefix=before, tools=self.tools)
            except (ValueError, TypeError, KeyError):
                return []
            found = [call.get("function", call) for call in parsed.get("tool_calls") or ()]
            return list(_json_calls(json.dumps(found, default=str)))
        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False).rpartition("</think>")[2]
        _, opener, rest = text.partition(self.opener) if self.opener else ("", "", text.lstrip())
        return list(_json_calls(rest)) if opener or rest.startswith(("{", "[")) else []

    def following(self, calls: list[dict[str, Any]], replies: Chat) -> list[int]:
        """What comes behind a turn's stop token, up to where the model speaks again.

        It is laid out behind a made-up turn. The real one stays as sampled, whatever a template would make of it.
        """
        tokeniser, marked = self.encoder.tokeniser, self.encoder.special.marked
        messages = [_as_message(each | {"content": marked(each["content"])}) for each in replies]
        if self.chat is None:
            return tokeniser.text(self.encoder.chat.prompt(messages))
        made_up = tuple(Call(call["name"] if call["name"].isidentifier() else NAME, {KEY: VALUE}) for call in calls)
        turn = Message("assistant", "", calls=made_up) if calls else ANSWER
        text = self._render([QUESTION, turn, *messages], as_prompt=True)
        word, start = VALUE if calls else ANSWERED, 0
        for _ in range(max(len(calls), 1)):
            start = text.index(word, start) + len(word)
        through, stop = self.chat.endings.through_stop(text, start) or (text[:start], "")
        # Behind the stop token, as tokenizers treat the start of a text differently.
        return tokeniser.text(stop + text[len(through) :])[len(tokeniser.text(stop)) :]
