"""From what rows say to tokens, for models that take texts as their tokenizer gives them.

For a score, a prompt and a response are the tokenizer's pair of texts. For a sequence-to-sequence model they are the
input and the target, and lie end to end with the loss mask on the target. For an embedding, the mask is what is pooled.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from launcher.data import too_long
from launcher.data.dialogue import Continuation, Dialogue, Document, Message, Retrieval
from launcher.data.encode import ReadRow
from launcher.data.examples import EncodedRow, Example, Fields, Tokens
from launcher.data.held_out import text_key
from launcher.data.parsing.reading import Content
from launcher.data.rows import Dropped, Row
from launcher.data.tally import Notice, Remarks, Tally
from launcher.errors import Refusal
from launcher.models.embedding import Embedder, embedder_of
from launcher.models.heads import head_of
from launcher.spec.schema import Spec

TYPES = "token_types"
"""A field, where the tokenizer gives those: for each sequence, its runs of one type with their lengths."""

Texts = tuple[str, str | None]
"""One text, or a pair."""


def as_pair(messages: list[Message]) -> tuple[str, str]:
    """What was said before the last message, and that."""
    return "\n\n".join(each.content for each in messages[:-1]), messages[-1].content


def _tokens(ids: list[int], first_marked: int = 0) -> Tokens:
    return Tokens(np.array(ids, np.int32), np.arange(len(ids)) >= first_marked)


class PlainEncoder:
    """It stands where `Encoder` does for a decoder, and counts in `tally` what became of each row."""

    chat, context_separator = None, "\n\n"

    def __init__(self, tokenizer: Any, spec: Spec) -> None:
        self.tokenizer, self.spec, self.limit = tokenizer, spec, spec.data.max_length
        self.writes, self.embeds = head_of(spec).predicts_tokens, spec.chosen_objective.head == "embedding"
        self.vocabulary, self.tally = len(tokenizer), Tally()
        self.added_tokens = {index: token for token, index in tokenizer.get_added_vocab().items()}
        self.unknown = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
        self._longest = 0
        """Of the row that is being encoded, before any cut."""
        if self.limit <= tokenizer.num_special_tokens_to_add(pair=not self.embeds) + 1:
            raise Refusal(f"data.max_length={self.limit} leaves no room beside the tokenizer's own tokens.")

    @cached_property
    def embedder(self) -> Embedder:
        return embedder_of(self.spec)

    def cache_key(self) -> list[Any]:
        of_tokenizer = [self.tokenizer.model_input_names, self.tokenizer.truncation_side]
        return [self.spec.model.family, of_tokenizer, self.embeds and self.embedder.for_tokens()]

    def _within(self, limit: int, *texts: str | None, beside: int = 0) -> Any:
        """The tokenizer's own cut, which keeps its closing token."""
        whole = self.tokenizer(*texts, verbose=False)
        self._longest = max(self._longest, len(whole["input_ids"]) + beside)
        return whole if len(whole["input_ids"]) <= limit else self.tokenizer(*texts, truncation=True, max_length=limit)

    def scored(self, sides: list[Texts], fields: Fields) -> Example:
        encoded = [self._within(self.limit, *texts) for texts in sides]
        if "token_type_ids" in encoded[0]:
            runs = [[(kind, len(list(run))) for kind, run in groupby(each["token_type_ids"])] for each in encoded]
            fields = {**fields, TYPES: runs}
        return Example(tuple(_tokens(each["input_ids"]) for each in encoded), fields)

    def answered(self, prompt: str, response: str) -> Tokens:
        """The prompt is cut to make room. A response without its end would teach the model never to stop."""
        target, least = self.tokenizer(text_target=response, verbose=False)["input_ids"], max(2, self.limit // 4)
        asked = self._within(max(least, self.limit - len(target)), prompt, beside=len(target))["input_ids"]
        if len(asked) + len(target) > self.limit:
            if self.spec.data.too_long in ("cut", "shorten"):
                target = target[: self.limit - len(asked)]
            else:
                self.tally.responses_cut += 1
                target = []
        return _tokens(asked + target, first_marked=len(asked))

    def embedded(self, text: str, is_query: bool) -> Tokens:
        embedder = self.embedder
        prompt = embedder.query_prompt if is_query else embedder.document_prompt
        prompt, text = (each.lower() if embedder.lowers_case else each for each in (prompt, text))
        ids, unpooled = self._within(self.limit, prompt + text)["input_ids"], 0
        if prompt and not embedder.pools_prompt:
            of_prompt = self.tokenizer(prompt)["input_ids"]
            unpooled = len(of_prompt) - (of_prompt[-1] in self.tokenizer.all_special_ids)
        return _tokens(ids, first_marked=unpooled)

    def _retrieval(self, content: Retrieval) -> Example:
        texts = (content.anchor, content.positive, *content.negatives)
        parts = [self.embedded(text, is_query=at == 0) for at, text in enumerate(texts)]
        if not all(part.loss_mask.any() for part in parts):
            raise Dropped("a text that has no token")
        whole = Tokens(np.concatenate([each.ids for each in parts]), np.concatenate([each.loss_mask for each in parts]))
        return Example((whole,), {"lengths": [len(each.ids) for each in parts], "keys": list(map(text_key, texts))})

    def _texts(self, content: Any, row: Row) -> list[Texts]:
        """A dialogue has a pair for each trained turn."""
        if isinstance(content, Dialogue) and not content.tools and not any(each.calls for each in content.messages):
            messages = content.messages
            return [as_pair(messages[: at + 1]) for at, each in enumerate(messages) if each.trained and at]
        if isinstance(content, Continuation):
            return [(content.prompt, content.response)]
        if isinstance(content, Document) and not self.writes:
            return [(content.text, None)]
        needed = "a prompt and a response" if self.writes else "a text, or a pair of texts,"
        raise Refusal(f"{row.where}: {self.spec.model.name} needs {needed} as plain words, with no tokens or tools.")

    def _examples(self, contents: Content, fields: Fields, row: Row) -> tuple[list[Example], str]:
        """With the text that the row is held out by."""
        if retrievals := [each for each in contents if isinstance(each, Retrieval)]:
            return list(map(self._retrieval, retrievals)), retrievals[0].anchor
        sides = [self._texts(each, row) for each in contents]
        if not all(sides):
            raise Dropped("blank prompt")
        if not self.writes:
            return [self.scored([side[-1] for side in sides], fields)], sides[0][0][0]
        answered = (
            [self.answered(prompt, response or "") for prompt, response in pairs] for pairs in zip(*sides, strict=False)
        )
        whole = [Example(tuple(each), fields) for each in answered if all(part.loss_mask.any() for part in each)]
        return whole, sides[0][0][0]

    def _encoded(self, row: Row, read_row: ReadRow) -> EncodedRow:
        remarks, tally, self._longest = Remarks(), self.tally, 0
        fields, contents = read_row(row, remarks)
        examples, prompt = self._examples(contents, fields, row)
        tally.lengths[self._longest] += 1
        if self._longest > self.limit:
            if self.spec.data.too_long == "refuse":
                raise Refusal(
                    f"{row.where}: this row has {self._longest:,} tokens, and data.max_length is {self.limit:,}.",
                    "Raise it, or set data.too_long to cut or drop.",
                )
            if self.spec.data.too_long == "drop" or not examples:
                raise Dropped(too_long.TOO_LONG)
            if len(sides := examples[0].sequences) == 2 and np.array_equal(sides[0].ids, sides[1].ids):
                raise Dropped(too_long.EQUAL_ONCE_CUT)
            tally.truncated += 1
        if self.unknown is not None and any(self.unknown in each.ids for one in examples for each in one.sequences):
            remarks.notices.add(Notice.UNKNOWN_TOKEN)
        tally.keep(remarks, row.where)
        return EncodedRow(examples, row, text_key(prompt))

    def encode(
        self, rows: Iterable[Row], read_row: ReadRow, refused: Callable[[Refusal], None]
    ) -> Iterator[EncodedRow]:
        for row in rows:
            self.tally.rows += 1
            try:
                yield self._encoded(row, read_row)
            except Dropped as reason:
                self.tally.drop(str(reason), row.where)
            except Refusal as refusal:
                refused(refusal)
