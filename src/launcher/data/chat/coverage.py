"""Whether what a message says is in the text that a template has made of it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from launcher.data.dialogue import Call

_WORD = re.compile(r"\w+")


def end_of(said: str, text: str, start: int = 0) -> int | None:
    """Where `said` ends in `text`. It may be trimmed, escaped or spaced otherwise, but has lost no word."""
    said = said.strip()
    if (at := text.find(said, start)) >= 0:
        return at + len(said)
    for spelling in (json.dumps(said, ensure_ascii=False)[1:-1], json.dumps(said)[1:-1], repr(said)[1:-1]):
        if (at := text.find(spelling, start)) >= 0:
            return at + len(spelling)
    for word in (words := _WORD.findall(said)):
        if (at := text.find(word, start)) < 0:
            return None
        start = at + len(word)
    return start if words else None


def end_of_call(call: Call | dict[str, Any], text: str, start: int = 0) -> int | None:
    """Templates have their own syntax for a call, so only its name and its arguments' words and numbers are sought."""
    if isinstance(call, dict):
        values = _words([value for name, value in call.items() if name not in ("id", "type")])
        ends = [end_of(word, text, start) for word in values]
        return None if None in ends else max([start, *filter(None, ends)])
    after_name = end_of(call.name, text, start)
    spelled = isinstance(call.as_saved, str) and call.as_saved.strip() and text.find(call.as_saved.strip(), start) >= 0
    ends = [end_of(word, text, start) for word in ([call.as_saved] if spelled else _words(call.arguments))]
    return None if after_name is None or None in ends else max([after_name, *filter(None, ends)])


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from (name, *_words(each)) if each is not None else ()
    elif isinstance(value, list):
        for each in value:
            yield from _words(each)
    elif value is not None and not isinstance(value, bool):  # templates spell those in several ways
        yield str(value)
