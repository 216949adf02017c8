"""From prompts and targets as text to tokens, with the prompt's tokens exactly those that it has at inference."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from launcher.data.chat.special_tokens import MARK, SpecialTokens, unmarked

_NO_MERGE = ("0", "\n", "§")  # whatever a text starts with, one of these does not join it


class Turn(NamedTuple):
    """One trained turn, as text."""

    context: str
    """What the model is given, since the turn before."""
    target: str
    """What it is to write, with its end token."""
    end: str


class Tokeniser:
    """Tokenises many texts or turns at once, adding no special tokens of its own."""

    def __init__(self, tokenizer: Any, special: SpecialTokens, apart: bool = False) -> None:
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.special, self.apart = special, apart

    def texts(self, texts: list[str]) -> list[list[int]]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [
            self._literally(text) if MARK in text else each.ids for text, each in zip(texts, encodings, strict=True)
        ]

    def text(self, text: str) -> list[int]:
        return self._literally(text) if MARK in text else self.backend.encode(text, add_special_tokens=False).ids

    def turns(self, examples: list[list[Turn]]) -> Iterator[list[tuple[list[int], list[int]]]]:
        """Each example as the tokens of its turns' contexts and targets."""
        # A context is tokenised behind the end token before it, as tokenizers treat the start of a text differently.
        leads = [["", *(turn.end for turn in turns[:-1])] for turns in examples]
        needed = [
            [self._texts_of(lead, turn) for lead, turn in zip(*pair, strict=True)]
            for pair in zip(leads, examples, strict=True)
        ]
        texts = list({text: None for example in needed for texts in example for text in texts})
        tokens = dict(zip(texts, self.texts(texts), strict=True))
        for turns, example in zip(examples, needed, strict=True):
            pieces = []
            for turn, texts_of_turn in zip(turns, example, strict=True):
                lead, context, header, both = (tokens[text] for text in texts_of_turn)
                merged = both[: len(header)] != header
                pieces.append(
                    (context[len(lead) :], self._continuation(turn.target) if merged else both[len(header) :])
                )
            yield pieces

    def _texts_of(self, lead: str, turn: Turn) -> tuple[str, str, str, str]:
        """Nothing before the context's last special token can change how the target is tokenised."""
        context = lead + turn.context
        if self.apart:
            return lead, context, "", turn.target
        starts = (
            []
            if MARK in context
            else [found.start() for found in self.special.pattern.finditer(context, len(context) - 100)]
        )
        header = context[starts[-1] :] if starts else context
        return lead, context, header, header + turn.target

    def _continuation(self, text: str) -> list[int]:
        """Its tokens in the middle of a text: with no space put before them, and joined to nothing."""
        for lead in _NO_MERGE:
            before, both = self.text(lead), self.text(lead + text)
            if both[: len(before)] == before:
                return both[len(before) :]
        return self.text(text)

    def _literally(self, text: str) -> list[int]:
        backend, ids = self._renamed
        # The copy knows special tokens by other names, so it takes their usual names for text.
        swapped = re.sub(f"({MARK})?({self.special.pattern.pattern})|{MARK}", _rename_unmarked, text)
        tokens = []
        for token in backend.encode(swapped, add_special_tokens=False).ids:
            name = str(self.backend.id_to_token(token))
            if token not in ids and name in self.special.names and name in text:
                tokens += [piece for each in name for piece in self._continuation(each)]  # it is an ordinary word too
            else:
                tokens.append(ids.get(token, token))
        return tokens

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[Any, int]]:
        """A copy in which special tokens have other names, and the original ids of its added tokens."""
        saved = json.loads(self.backend.to_str())
        for token in saved["added_tokens"]:
            if token["content"] in self.special.names:
                token["content"] = _private(token["content"])
        copy = Tokenizer.from_str(json.dumps(saved))
        return copy, {copy.token_to_id(token["content"]): token["id"] for token in saved["added_tokens"]}


def _private(name: str) -> str:
    return f"\U000f0000{name}"


def _rename_unmarked(found: re.Match[str]) -> str:
    return _private(found[2]) if found[2] and not found[1] else unmarked(found[0])
