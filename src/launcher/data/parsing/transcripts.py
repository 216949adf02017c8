"""Pairs of whole texts with no prompt beside them. What the two share is the prompt."""

import re
from dataclasses import replace
from os.path import commonprefix

from launcher.data.dialogue import Continuation, Message
from launcher.data.parsing.messages import answer
from launcher.data.rows import Dropped

_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
NOTHING_SHARED = "no start that chosen and rejected share, to serve as the prompt"


def turns_of(text: str) -> list[Message] | None:
    """The messages of a transcript as in Anthropic's HH set. None for any other text."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[0::2]:
        return None
    return [
        Message("user", said) if speaker == "Human" else answer(said, trained=True)
        for speaker, said in zip(parts[0::2], parts[1::2], strict=True)
    ]


def split_turns(chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    """Each side, with the turns that they share not trained."""
    if chosen == rejected:
        raise Dropped("chosen equals rejected")
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if not shared or chosen[shared].role != "assistant" or rejected[shared].role != "assistant":
        raise Dropped("chosen and rejected that answer different prompts")
    prompt = [replace(message, trained=False) for message in chosen[:shared]]
    return [prompt + side[shared:] for side in (chosen, rejected)]


def split_texts(chosen: str, rejected: str) -> list[Continuation]:
    """Before the space that precedes the first word to differ, since tokenizers join a space to what follows it."""
    if chosen == rejected:
        raise Dropped("chosen equals rejected")
    shared = commonprefix([chosen, rejected])
    prompt = shared.rstrip() if shared[-1:].isspace() else shared.rsplit(maxsplit=1)[0] if " " in shared else shared
    is_mid_word = prompt == shared and shared.isascii() and shared[-1:].isalnum()
    if is_mid_word or not prompt.strip():
        raise Dropped(NOTHING_SHARED)
    return [Continuation(prompt, side[len(prompt) :]) for side in (chosen, rejected)]
