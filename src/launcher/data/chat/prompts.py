"""The inference prompt of each of a dialogue's turns, in time that grows with the dialogue and not with its square."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from launcher.data.chat.template import Chat, Rejected, Template

_FIRST_TURNS = 8


class Prompt(NamedTuple):
    """The text that the model is given for one turn."""

    text: str
    chat: Chat
    """Messages whose prompt ends as `text` does: all that came before, or the first and the last few."""
    chat_text: str


class Prompts:
    """Renders the prompts of one dialogue, from a few of its messages where that gives the same text."""

    def __init__(self, template: Template, chat: Chat, tools: Any) -> None:
        self.template, self.chat, self.tools = template, chat, tools

    def at(self, turn: int) -> Prompt:
        text = self.template.prompt(self.chat[:turn], self.tools)
        return Prompt(text, self.chat[:turn], text)

    def following(self, known: Prompt, turns: list[int]) -> Iterator[Prompt]:
        """Those of `turns[1:]`, where `known` is that of `turns[0]`."""
        steps = self._steps(turns) if len(turns) > _FIRST_TURNS else None
        if steps is None or known.text + "".join(added for added, _ in steps) != self.at(turns[-1]).text:
            yield from map(self.at, turns[1:])
            return
        text = known.text
        for added, short in steps:
            text += added
            yield short._replace(text=text)

    def _steps(self, turns: list[int]) -> list[tuple[str, Prompt]] | None:
        """What each turn's prompt adds to the one before, judged with the dialogue's middle left out."""
        asks = [index for index, message in enumerate(self.chat[: turns[-1]]) if message["role"] == "user"]
        opening, steps = self.chat[: asks[1]] if len(asks) > 1 else [], []
        for earlier, turn in pairwise(turns):
            start = next((at for at in range(earlier, len(opening), -1) if self.chat[at]["role"] == "user"), None)
            if start is None:
                return None
            chat = opening + self.chat[start:turn]
            try:
                before = self.template.prompt(opening + self.chat[start:earlier], self.tools)
                after = self.template.prompt(chat, self.tools)
            except Rejected:
                return None
            if not after.startswith(before):
                return None
            steps.append((after[len(before) :], Prompt(after, chat, after)))
        return steps


def in_stretches(turns: list[int]) -> Iterator[list[int]]:
    """Each is twice as long as the one before, and starts with the turn that ended it."""
    start, length = 0, _FIRST_TURNS - 1
    while start < len(turns) - 1:
        yield turns[start : start + length + 1]
        start, length = start + length, 2 * length
