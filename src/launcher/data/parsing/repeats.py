"""Joining a prompt to a response, which may say the prompt over again."""

import re
from dataclasses import replace

from launcher.data.dialogue import Message
from launcher.data.tally import Notice

_GREETING = re.compile(r"[^\W\d]+( [^\W\d]+)?[.!?]?")


def without_prompt(prompt: str, response: str) -> str | None:
    """The rest of a text that starts with its prompt. An answer to "Hello" may start with that word by itself."""
    prompt, response = prompt.strip(), response.lstrip()
    is_greeting = len(prompt) < 16 and _GREETING.fullmatch(prompt)
    return response[len(prompt) :].lstrip() if prompt and response.startswith(prompt) and not is_greeting else None


def joined(prompt: list[Message], reply: list[Message], notices: set[Notice], last_only: bool) -> list[Message]:
    """The prompt is not trained. `last_only` trains one turn of a reply that is a whole dialogue."""
    if not any(message.role == "user" for message in reply[:2]) or _goes_on(prompt, reply):
        return _untrained(prompt) + reply
    if repeated := _overlap(prompt, reply):
        prompt, reply = prompt[:-repeated] + reply[:repeated], reply[repeated:]
    else:
        has_system = reply[0].role == "system"
        kept = [message for message in prompt if message.role == "system" and not has_system]
        if not set(_said(prompt)) <= set(_said(kept + reply)):
            notices.add(Notice.PROMPT_TWICE)
        prompt = kept
    return _untrained(prompt + reply[:-1]) + reply[-1:] if last_only else _untrained(prompt) + reply


def _goes_on(prompt: list[Message], reply: list[Message]) -> bool:
    if not prompt or _said(prompt[:1])[0] in _said(reply[:2]) or _overlap(prompt, reply):
        return False
    return (prompt[-1].role == "assistant") != (reply[0].role == "assistant")


def _overlap(prompt: list[Message], reply: list[Message]) -> int:
    """How many of the prompt's last messages the reply starts with."""
    ends, starts = _said(prompt), _said(reply)
    return next((count for count in range(min(len(ends), len(starts)), 0, -1) if ends[-count:] == starts[:count]), 0)


def _said(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message.role, message.content.strip()) for message in messages]


def _untrained(messages: list[Message]) -> list[Message]:
    return [replace(message, trained=False) if message.trained else message for message in messages]
