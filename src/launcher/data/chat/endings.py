"""Where a turn ends: at the token that makes the model stop."""

import re
from os.path import commonprefix
from typing import Any

from launcher.data.chat.dialect import ANSWER, ANSWERED, ASKED, QUESTION, Dialect
from launcher.data.chat.special_tokens import MARK, any_of


class Endings:
    """Knows how one template closes a turn, and cuts a turn's text at its stop token."""

    def __init__(self, tokenizer: Any, stops: list[str], dialect: Dialect) -> None:
        self.eos: str = tokenizer.eos_token
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.special = tuple(token.content for token in added if token.special)
        once = dialect.sample(dialect.form, [*dialect.opening, QUESTION, ANSWER])
        again = dialect.sample(dialect.form, [*dialect.opening, QUESTION, ANSWER, QUESTION], as_prompt=True)
        closing = once.partition(ANSWERED)[2]
        before_answer = again.partition(ANSWERED)[2].partition(ASKED)[2]
        before_question = again.partition(ANSWERED)[2].partition(ASKED)[0]
        # Some templates open the next answer whether asked to or not. That comes with the end of the turn before it.
        goes_on = not before_question.startswith(closing.rstrip())
        self.always_opens = commonprefix([closing[::-1], before_answer[::-1]])[::-1].strip() if goes_on else ""

        self.unheeded: str | None = None
        """The template's own end token, if generation would not stop at it."""
        if not any(stop in closing or before_question.lstrip().startswith(stop) for stop in stops):
            tokens = re.findall(any_of(token.content for token in added), closing)
            if tokens and not goes_on:
                self.unheeded = tokens[-1]
            elif tokens and self.always_opens != tokens[0]:  # the others belong to what comes next
                self.unheeded = tokens[0]
        self.stops = tuple(filter(None, [*stops, self.unheeded]))
        self._stop = re.compile(f"(?<!{MARK})(?:{any_of(self.stops)})")
        behind_stop = self._stop.split(before_question, maxsplit=1)[1:]
        opener = behind_stop and re.search(any_of(set(self.special) - set(self.stops)), behind_stop[0])
        self._opener = opener[0] if opener else None

    def own_part(self, text: str, words_end: int) -> str:
        """Without another speaker's turn, which some templates put behind every dialogue."""
        before, opener, _ = text[words_end:].partition(self._opener or "\0")
        return text[:words_end] + before if opener else text

    def interrupts(self, text: str, typed: str) -> bool:
        """Whether the template itself ends the turn within `text`, so that the model would never write the rest."""
        return len(self._stop.findall(text)) > len(self._stop.findall(typed))

    def through_stop(self, text: str, words_end: int) -> tuple[str, str] | None:
        """The text up to and including the first end token behind the turn's own words, and that token."""
        found = self._stop.search(text, words_end)
        return (text[: found.end()], found[0]) if found else None

    def without_stop(self, text: str, words_end: int, following: str) -> tuple[str, str, bool]:
        """The same for a text with no such token, and whether EOS had to be added. `following` is what comes next."""
        if found := self._stop.match(following.lstrip()):  # the model hands over by opening the next speaker's turn
            return text + following[: following.index(found[0])] + found[0], found[0], False
        closing = text[words_end:].rstrip().removesuffix(self.always_opens).rstrip()
        own = max((token for token in self.special if closing.endswith(token)), key=len, default=None)
        text = text[:words_end] + closing
        return (text, own, False) if own else (text + self.eos, self.eos, True)
