"""What the model has to write, after exactly its inference prompt, to give a turn.

Mostly the finished dialogue starts with the prompt, and the rest is the turn. Where it does not, the two are compared
from the last words before the turn, since a template may write what is earlier in two ways.
"""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from launcher.data.chat.dialect import ANSWER, ANSWERED, THOUGHT, Form
from launcher.data.chat.prompts import Prompt
from launcher.data.chat.template import Chat, Template
from launcher.data.dialogue import Message
from launcher.data.rows import Dropped
from launcher.data.tally import Notice

_HERE = "zq9xk"
_TAG = r"[\w:]*(?:think|thought|reasoning)[\w:]*"
_OPENS_REASONING = re.compile(rf"<({_TAG})>\s*$", re.IGNORECASE)
_CLOSES_REASONING = re.compile(rf"</{_TAG}>\s*$", re.IGNORECASE)
_HALF_A_TAG_OR_WORD = re.compile(r"(?:<[^<>\s]*|\[[^\[\]\s]*|\w+)$")


@dataclass
class Target:
    """Works out the text of one turn, given its prompt."""

    template: Template
    form: Form
    tools: Any
    prompt: Prompt
    index: int
    notices: set[Notice]

    def text(self, message: Message) -> str:
        """It runs on to the end of the finished dialogue."""
        tail = self.prompt.text[-40:]
        if message.tagged_reasoning and _CLOSES_REASONING.search(tail):
            message = message.without_reasoning()
        finished = self.template.finished([*self.prompt.chat, self._written(message)], self.tools)
        if finished.startswith(self.prompt.chat_text):
            text = finished[len(self.prompt.chat_text) :]
        else:
            text, message = self._from_last_words(message)
        opened = _OPENS_REASONING.search(tail)
        return self._with_reasoning(text, message, opened[1] if opened else None)

    def _written(self, message: Message) -> dict[str, Any]:
        return self.form.message(
            replace(message, inline=message.tagged_reasoning) if message.reasoning else message, self.index
        )

    def _from_last_words(self, message: Message) -> tuple[str, Message]:
        """The text, and the message as far as it can follow the prompt."""
        chat = _with_place_marked(self.prompt.chat)
        opening = self.template.prompt(chat, self.tools).rpartition(_HERE)[2]

        def laid_out(turn: Message) -> str:
            return self.template.finished([*chat, self._written(turn)], self.tools).rpartition(_HERE)[2]

        if (text := _after(opening, laid_out(message), message)) is not None:
            return text, message
        # The prompt holds something that the finished turn lacks. It may open reasoning, which then has to be closed.
        if not message.reasoning and self.form.reasoning:
            text = _after(opening, laid_out(replace(message, reasoning=THOUGHT)), message)
            if text and text.lstrip().startswith(THOUGHT):
                self.notices.add(Notice.REASONING_CLOSED)
                return text.replace(THOUGHT, "", 1), message
        bare, header = message.without_reasoning(), laid_out(ANSWER).partition(ANSWERED)[0]
        whole = laid_out(bare)
        if message.reasoning and (text := _after(opening, whole, bare)) is not None:
            return text, bare
        if _after(opening, header, bare) is not None:  # only a plain answer can follow this prompt
            raise Dropped("a turn that cannot follow the template's own prompt")
        shared = header if whole.startswith(header) else _HALF_A_TAG_OR_WORD.sub("", commonprefix([header, whole]))
        return whole[len(shared) :], message if _OPENS_REASONING.search(opening) or opening.endswith(header) else bare

    def _with_reasoning(self, text: str, message: Message, opened: str | None) -> str:
        """Writes the reasoning where the template has left it out. `opened` is the tag that the prompt leaves open."""
        tag = opened or "think"
        if opened:
            text = re.sub(rf"^\s*<{tag}>\s*", "", text)
        if message.reasoning and message.reasoning.strip() not in text and (opened or not self.form.reasoning):
            if opened and f"</{tag}>" in text and text.partition(f"</{tag}>")[0].strip():
                return text  # it is there, in the template's own spelling
            block = message.tagged_reasoning.replace("think>", f"{tag}>")
            bare = re.sub(rf"^\s*<{tag}>\s*", "", block)
            block = bare if opened else block if bare != block else f"<{tag}>\n{block}"
            self.notices.add(Notice.REASONING_WRITTEN)
            return block + re.sub(rf"^\s*(<{tag}>)?\s*</{tag}>\s*", "", text)
        if opened and f"</{tag}>" not in text:
            self.notices.add(Notice.REASONING_CLOSED)
            return f"\n</{tag}>\n\n{text}"
        if message.reasoning and not message.inline and not self.form.reasoning:
            self.notices.add(Notice.REASONING_WRITTEN)
        return text


def _with_place_marked(chat: Chat) -> Chat:
    content = chat[-1].get("content") or ""
    marked = content + _HERE if isinstance(content, str) else [*content, {"type": "text", "text": _HERE}]
    return [*chat[:-1], {**chat[-1], "content": marked}]


@lru_cache(maxsize=64)
def _but_for_spaces(text: str) -> re.Pattern[str]:
    return re.compile("".join(rf"\s*{re.escape(each)}" for each in text if not each.isspace()))


def _after(opening: str, text: str, message: Message) -> str | None:
    """The rest of `text`, if it starts with `opening`. Templates are careless about their own spaces."""
    if text.startswith(opening):
        return text[len(opening) :]
    if len(opening) > 2000 or not (found := _but_for_spaces(opening).match(text)):
        return None
    rest = text[found.end() :]
    if not opening[-1:].isspace():
        return rest
    indent = message.content[: len(message.content) - len(message.content.lstrip())]
    return (
        indent + rest.lstrip()
        if rest.lstrip().startswith(message.content.strip() or "\0") and rest.startswith(indent)
        else rest.lstrip()
    )
