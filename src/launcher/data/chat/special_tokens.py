"""Names of special tokens that the data spells out. A marked name is tokenised as the text that it is."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

MARK = "71093850462781935"
"""Goes before a name. Digits pass unchanged through a template's escaping and changes of case."""


def any_of(names: Iterable[str]) -> str:
    """A pattern that prefers the longest."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def in_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: in_strings(each, change) for name, each in value.items()}
    if isinstance(value, list):
        return [in_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


class SpecialTokens:
    """Finds a tokenizer's special names in users' text, and marks those that are to stay text."""

    def __init__(self, tokenizer: Any, framing: str) -> None:
        """`framing` is a template's own text. Some tokenizers do not flag the tokens in it as special."""
        added = tokenizer.added_tokens_decoder.values()
        self.names = {
            token.content
            for token in added
            if token.content.strip() and (token.special or (token.content in framing and len(token.content) > 1))
        }
        self.pattern = re.compile(any_of(self.names))
        self._starts = {name[0] for name in self.names}

    def found_in(self, text: str) -> list[str]:
        return self.pattern.findall(text) if any(start in text for start in self._starts) else []

    def marked(self, text: str, only: Collection[str] | None = None) -> str:
        return self.pattern.sub(lambda name: MARK + name[0] if only is None or name[0] in only else name[0], text)
