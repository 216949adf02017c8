"""A dialogue as the model will see it, and which characters of it the assistant wrote."""

import os
import re
from typing import Any, NamedTuple

from jinja2 import TemplateError

from launcher.data.formats import Dialogue, Message
from launcher.errors import Refusal, first_line


class Rendered(NamedTuple):
    text: str
    trained: list[tuple[int, int]]


class Renderer:
    """Finds assistant turns by rendering each prefix, so templates need no generation markers."""

    def __init__(self, tokenizer: Any, template_args: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template_args = template_args
        self.eos: str = tokenizer.eos_token
        added = sorted({self.eos, *tokenizer.get_added_vocab()}, key=len, reverse=True)
        self.markers = tuple(token for token in added if token.strip())
        self.end_of_turn = re.compile(r"\s*(" + "|".join(map(re.escape, self.markers)) + ")")

    def prompt(self, messages: list[Message], tools: Any = None) -> str:
        """The text that the next assistant turn continues."""
        if not self.tokenizer.chat_template:
            return "".join(message["content"] + "\n" for message in messages)
        return self._apply(messages, tools, add_generation_prompt=True)

    def _apply(self, messages: list[Message], tools: Any, add_generation_prompt: bool = False) -> str:
        text: str = self.tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=add_generation_prompt, **self.template_args
        )
        return text

    def render(self, dialogue: Dialogue, where: str) -> Rendered:
        if not self.tokenizer.chat_template:
            return self._without_template(dialogue, where)
        try:
            return self._with_template(dialogue, where)
        except (TemplateError, TypeError) as error:
            raise Refusal(
                f"{where}: the chat template rejects this dialogue: {first_line(error)}",
                "Mend the row, or choose another template with model.chat_template.",
            ) from None

    def _without_template(self, dialogue: Dialogue, where: str) -> Rendered:
        *before, answer = dialogue.messages
        if [message["role"] for message in before] not in (["user"], ["system", "user"]):
            raise Refusal(
                f"{where}: this is a conversation, and the model has no chat template to mark its turns.",
                "Add model.chat_template=plain, which needs no new tokens, or start from an instruction-tuned model.",
            )
        prompt = self.prompt(before)
        text = prompt + answer["content"].removesuffix(self.eos) + self.eos
        return Rendered(text, [(len(prompt), len(text))])

    def _with_template(self, dialogue: Dialogue, where: str) -> Rendered:
        messages, tools = dialogue.messages, dialogue.tools
        text = self._apply(messages, tools).rstrip()
        if not text.endswith(self.markers):
            text += self.eos  # or the model would never learn to stop
        trained: list[tuple[int, int]] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index < max(dialogue.first_trained, 1):
                continue
            start = self._turn_start(text, messages[:index], tools, trained[-1][1] if trained else 0)
            said = message["content"].strip()
            through = text if index == len(messages) - 1 else self._apply(messages[: index + 1], tools).rstrip()
            if text.startswith(through) and start < len(through) and said[-20:] in through[start:]:
                trained.append((start, len(through)))
                continue
            # Some templates write a turn differently once it is no longer the last, dropping its reasoning, say.
            said = said.rpartition("</think>")[2].strip()
            found = text.find(said, start) if said else -1
            if found < 0:
                raise Refusal(
                    f"{where}: the chat template drops or rewrites message {index + 1}, "
                    "so its tokens cannot be marked.",
                    "Choose another with model.chat_template, or train on every token with data.train_on=all.",
                )
            ending = self.end_of_turn.match(text, found + len(said))
            trained.append((found, ending.end() if ending else found + len(said)))
        return Rendered(text, trained)

    def _turn_start(self, text: str, before: list[Message], tools: Any, earliest: int) -> int:
        prompt = self.prompt(before, tools)
        if text.startswith(prompt):
            return len(prompt)
        return max(earliest, len(os.path.commonprefix([prompt, text])))  # noqa: RUF071
