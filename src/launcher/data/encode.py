"""From what rows say to tokens and their loss mask."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from launcher.data import too_long
from launcher.data.chat.dialect import ANSWER
from launcher.data.chat.layout import RenderedDialogue, Templated, Untemplated
from launcher.data.chat.special_tokens import SpecialTokens, in_strings, unmarked
from launcher.data.chat.template import OTHER_TEMPLATE
from launcher.data.chat.tokenise import Tokeniser, Turn
from launcher.data.dialogue import Call, Continuation, Dialogue, Document, Message, Tokenised, Unanswered
from launcher.data.examples import EncodedRow, Example, Fields, Tokens
from launcher.data.held_out import key_of, prompt_key, text_key
from launcher.data.media.items import Media
from launcher.data.parsing.fields import is_empty
from launcher.data.parsing.reading import Content
from launcher.data.rows import Dropped, Row
from launcher.data.scored_token import ScoredToken
from launcher.data.tally import Notice, Remarks, Tally
from launcher.data.too_long import Sequences, Uncut
from launcher.data.windows import Windows
from launcher.errors import Refusal
from launcher.models.heads import head_of
from launcher.models.tokenizer import ALPACA_INPUT, adds_bos
from launcher.spec.schema import Spec

if TYPE_CHECKING:
    from launcher.data.media.inspecting import Inspector
    from launcher.data.media.placing import Found
    from launcher.data.media.processing import Processing

_BATCH_CHARACTERS, _BATCH_ROWS_WITH_MEDIA = 2**18, 64

ReadRow = Callable[[Row, Remarks], tuple[Fields, Content]]
"""From a row to its format's own fields, and what it says."""


@dataclass
class _Read:
    """A row that waits for its batch to be tokenised."""

    row: Row
    remarks: Remarks
    document: Document | None = None
    given: Tokenised | None = None
    fields: Fields = field(default_factory=dict)
    sides: list[RenderedDialogue] = field(default_factory=list)
    """The dialogue, or the chosen and the rejected."""
    templated: bool = False
    """Whether a chat template laid the sides out."""
    prompt_key: int | None = None
    media: Future[list[Found]] | None = None
    """Of each side. Their files are checked while more rows are read."""

    def size(self) -> int:
        turns = [turn for side in self.sides for example in side.examples for turn in example]
        size = sum(len(turn.context) + len(turn.target) for turn in turns)
        size += _BATCH_CHARACTERS // _BATCH_ROWS_WITH_MEDIA if self.media else 0
        return size + (len(self.document.text) if self.document else 0) + (len(self.given.ids) if self.given else 0)


class Encoder:
    """Lays rows out with the chat template, tokenises them in batches, and counts in `tally` what became of each."""

    def __init__(self, tokenizer: Any, spec: Spec, stops: list[str] | None = None) -> None:
        self.data, self.vocabulary = spec.data, len(tokenizer)
        self.added_tokens = {index: token for token, index in tokenizer.get_added_vocab().items()}
        self.templated = bool(tokenizer.chat_template)
        self.chat: Templated | Untemplated = Untemplated(tokenizer.eos_token)
        if self.templated:
            self.chat = Templated(
                tokenizer, spec.model.template_args, stops or [tokenizer.eos_token], spec.data.train_after_end
            )
        self.special = SpecialTokens(tokenizer, self.chat.framing)
        self.tokeniser = Tokeniser(tokenizer, self.special, spec.data.tokenise_apart)
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int = tokenizer.eos_token_id
        self.eos_text: str = tokenizer.eos_token
        self.adds_bos = adds_bos(tokenizer)
        # Some tokenizers name another special token as the unknown one, and never need it.
        is_needed = tokenizer.unk_token_id in self.tokeniser.text("\U00010400\u0f00")
        self.unknown: int | None = tokenizer.unk_token_id if is_needed else None
        self.tally = Tally()
        self.windows = Windows(spec.data, self.eos, lambda ids: self._with_one_bos(ids, templated=False))
        self.scored: ScoredToken | None = None
        if not head_of(spec).predicts_tokens:
            self.scored = ScoredToken(tokenizer, self.tokeniser, self.added_tokens, spec)
        self.processing: Processing | None = None
        self.inspector: Inspector | None = None
        """Whoever encodes rows with media sets it."""
        if spec.model.media:
            self._start_processing(spec)

    def _start_processing(self, spec: Spec) -> None:
        from launcher.data.media.placing import Placer
        from launcher.data.media.processing import Processing

        if not self.templated:
            raise Refusal(
                f"{spec.model.name} has no chat template to say where an image or a recording goes.", OTHER_TEMPLATE
            )
        self.processing = Processing(spec)
        self.placer = Placer(self.processing)

    @property
    def context_separator(self) -> str:
        """What stands between a row's prompt and its input. Alpaca's layout has a heading for that."""
        if isinstance(self.chat, Templated) and ALPACA_INPUT.strip() in str(self.chat.template.tokenizer.chat_template):
            return ALPACA_INPUT
        return "\n" if self.data.context_on_next_line else "\n\n"

    def prompt(self, text: str, as_dialogue: bool) -> list[int]:
        """Tokens to generate from, laid out as in training."""
        wrapped = as_dialogue and self.templated
        text = self._spelled(text, Remarks(), wrapped)
        shown = self.chat.prompt([Message("user", text)]) if as_dialogue else text
        return self._with_one_bos(self.tokeniser.text(shown), wrapped)

    def prompt_of(self, prompt: Unanswered) -> list[int]:
        """The same for messages."""
        return self._with_one_bos(self.tokeniser.text(self._asking(prompt, Remarks())), self.templated)

    def prompt_with(self, prompt: Unanswered, media: Sequence[Media]) -> Tokens:
        """The same for messages that have these images and recordings."""
        assert self.processing
        found = [(each, self.processing.span(each.kind, each.size)) for each in media]
        laid = RenderedDialogue([[Turn(self._asking(prompt, Remarks()), "", "")]])
        (turns,) = self.tokeniser.turns(self.placer.with_surroundings(laid, found, "a prompt").examples)
        return self.placer.with_spans(self._sequence_of(turns, templated=True), found).tokens

    def scored_dialogue(self, messages: list[Message]) -> Tokens:
        """For a score head: a finished dialogue, which may end on a blank answer."""
        assert self.scored
        wrapped = [replace(each, content=self._spelled(each.content, Remarks(), self.templated)) for each in messages]
        if isinstance(self.chat, Templated):
            text = self.chat.template.finished(self.chat.dialect.form.write(wrapped))
            return self.scored.of_tokens(self._with_one_bos(self.tokeniser.text(text), templated=True))
        text = self.chat.prompt(wrapped[:-1]) + wrapped[-1].content + self.eos_text
        return self.scored.of_response(self._with_one_bos(self.tokeniser.text(text), templated=False))

    def _asking(self, prompt: Unanswered, remarks: Remarks) -> str:
        """The text that a trained turn would follow. It is laid out with a made-up one, for the same checks."""
        answered = Dialogue([*prompt.messages, replace(ANSWER, trained=True)], prompt.tools)
        text = _prompt_of(self._lay_out(answered, remarks))
        remarks.notices -= {Notice.END_ADDED, Notice.REASONING_CLOSED}  # they are of the made-up turn
        return text

    def _with_one_bos(self, ids: list[int], templated: bool) -> list[int]:
        if ids[:2] == [self.bos, self.bos]:
            return ids[1:]
        # A template that leaves BOS out does so on purpose: chat inference tokenises its text with no additions.
        # A processor does add it.
        is_added = bool(self.processing and self.processing.adds_bos) if templated else self.adds_bos
        needed = is_added and ids[:1] != [self.bos]
        return [self.bos, *ids] if needed and self.bos is not None else ids

    def encode(
        self, rows: Iterable[Row], read_row: ReadRow, refused: Callable[[Refusal], None]
    ) -> Iterator[EncodedRow]:
        """The examples of each dialogue together, and each window of a text by itself.

        `refused` gets what is wrong with a row. Unless it raises that, the row is skipped.
        """
        batch, size = list[_Read](), 0
        for row in rows:
            self.tally.rows += 1
            try:
                batch.append(self._read(row, read_row))
            except Dropped as reason:
                self.tally.drop(str(reason), row.where)
                continue
            except Refusal as refusal:
                refused(refusal)
                continue
            size += batch[-1].size()
            if size > _BATCH_CHARACTERS:
                yield from self._encode_batch(batch)
                batch, size = [], 0
        yield from self._encode_batch(batch)
        yield from (EncodedRow([window], row) for window in self.windows.end())

    def _read(self, row: Row, read_row: ReadRow) -> _Read:
        read = _Read(row, Remarks())
        read.fields, contents = read_row(row, read.remarks)
        for content in contents:
            if isinstance(content, Document):
                read.document = replace(content, text=self._spelled(content.text, read.remarks, wrapped=False))
                read.prompt_key = text_key(content.text) if self.scored else None
            elif isinstance(content, Tokenised):
                self._check_ids(content, row)
                read.given, read.prompt_key = content, _key_of_given_prompt(content)
            elif isinstance(content, Continuation):
                read.sides.append(self._continued(content, read.remarks))
                read.prompt_key = text_key(content.prompt)
            elif isinstance(content, Dialogue | Unanswered):
                read.templated, read.prompt_key = self.templated, prompt_key(content.messages)
                try:
                    if isinstance(content, Unanswered):
                        read.sides.append(RenderedDialogue([[Turn(self._asking(content, read.remarks), "", "")]]))
                    else:
                        read.sides.append(self._lay_out(content, read.remarks))
                except Refusal as refusal:
                    raise Refusal(f"{row.where}: {refusal.problem}", *refusal.details) from None
        if len(read.sides) == 2 and any(len(side.examples) > 1 for side in read.sides):
            raise Dropped("a response of several turns, which the template cannot write as one sequence")
        if self.inspector:
            dialogues = [each for each in contents if isinstance(each, Dialogue | Unanswered)]
            attached = [[each for message in side.messages for each in message.media] for side in dialogues]
            read.media = self.inspector.start(attached, row) if any(attached) else None
        return read

    def _check_ids(self, given: Tokenised, row: Row) -> None:
        if (outside := given.ids[(given.ids < 0) | (given.ids >= self.vocabulary)]).size:
            raise Refusal(
                f"{row.where}: the token {outside[0]} is not among the model's {self.vocabulary:,}.",
                "The rows were made with another tokenizer. Tokenise them with this model's, or give the text.",
            )

    def _continued(self, text: Continuation, remarks: Remarks) -> RenderedDialogue:
        prompt, response = (self._spelled(part, remarks, wrapped=False) for part in (text.prompt, text.response))
        return RenderedDialogue([[Turn(prompt, response.removesuffix(self.eos_text) + self.eos_text, self.eos_text)]])

    def _spelled(self, text: str, remarks: Remarks, wrapped: bool) -> str:
        """With special tokens' names marked where they are to stay text. `wrapped` is for a template's prompt."""
        if not (names := self.special.found_in(text)):
            return text
        as_text = wrapped if self.data.special_tokens == "auto" else self.data.special_tokens == "text"
        # As tokens, these would wait for an image that never comes.
        of_media = self.processing.token_names.intersection(names) if self.processing else set()
        marked = set(names) if as_text else of_media
        remarks.as_text |= marked
        remarks.as_tokens |= set(names) - marked
        return self.special.marked(text, only=marked) if marked else text

    def _with_marks(self, dialogue: Dialogue, remarks: Remarks) -> Dialogue:
        def marked(value: Any, wrapped: bool) -> Any:
            return in_strings(value, lambda text: self._spelled(text, remarks, wrapped))

        messages = []
        for message in dialogue.messages:
            wrapped = self.templated and message.role != "assistant"
            if message.calls or message.reasoning or message.extras or self.special.found_in(message.content):
                said = {name: marked(getattr(message, name), wrapped) for name in ("content", "reasoning")}
                inline = message.inline.replace(message.reasoning, said["reasoning"])
                calls = tuple(
                    replace(call, arguments=marked(call.arguments, wrapped), as_saved=marked(call.as_saved, wrapped))
                    if isinstance(call, Call)
                    else marked(call, wrapped)
                    for call in message.calls
                )
                message = replace(message, **said, inline=inline, calls=calls, extras=marked(message.extras, True))
            messages.append(message)
        return Dialogue(messages, marked(dialogue.tools, self.templated))

    def _lay_out(self, dialogue: Dialogue, remarks: Remarks) -> RenderedDialogue:
        laid = self.chat.lay_out(self._with_marks(dialogue, remarks), self._is_past_limit)
        if remarks.as_text and self.templated:
            plain = self.chat.lay_out(dialogue, self._is_past_limit)
            if _prompt_of(plain) != unmarked(_prompt_of(laid)):  # the template looks for that name, so it is meant
                laid, remarks.as_tokens, remarks.as_text = plain, remarks.as_tokens | remarks.as_text, set()
        remarks.notices |= laid.notices
        extras = {name: value for message in dialogue.messages for name, value in message.extras.items()}
        for name, value in extras.items():
            if name != "tool_call_id" and not is_empty(value) and str(value) not in _prompt_of(laid):
                remarks.unused_fields.add(f"messages.{name}")
        return laid

    def _is_past_limit(self, prompt: str) -> bool:
        return len(self.tokeniser.text(prompt)) > self.data.max_length

    def _encode_batch(self, batch: list[_Read]) -> Iterator[EncodedRow]:
        for read in (each for each in batch if each.media):
            self._await_media(read)
        documents = iter(self.tokeniser.texts([read.document.text for read in batch if read.document]))
        turns = self.tokeniser.turns([example for read in batch for side in read.sides for example in side.examples])
        for read in batch:
            if read.document and not self.scored:
                ids = next(documents)
                self._keep(read, [ids])
                windows = self.windows.of(ids, read.document.continues, read.fields)
                yield from (EncodedRow([window], read.row) for window in windows)
                continue
            sides = [[self._sequence_of(next(turns), read.templated) for _ in side.examples] for side in read.sides]
            if read.media:
                pairs = zip(sides, read.media.result(), strict=True)
                sides = [[self.placer.with_spans(each, found) for each in side] for side, found in pairs]
            if read.document:
                ids = self._with_one_bos(next(documents), templated=False)
                sides = [[Uncut(Tokens(np.array(ids, np.int32), np.ones(len(ids), np.bool_)), [0], [len(ids)])]]
            whole: list[tuple[Uncut, ...]] = list(zip(*sides, strict=True)) if sides else [(self._given(read),)]
            try:
                kept = self._within_limit(whole, read)
            except Dropped as reason:
                self.tally.drop(str(reason), read.row.where)
                continue
            self._keep(read, [sequence.ids for sequences in kept for sequence in sequences])
            examples = [
                Example(tuple(self._for_the_head(each, read) for each in sequences), read.fields) for sequences in kept
            ]
            yield EncodedRow(examples, read.row, read.prompt_key)

    def _await_media(self, read: _Read) -> None:
        assert read.media
        pairs = list(zip(read.sides, read.media.result(), strict=True))
        read.sides = [self.placer.with_surroundings(side, found, read.row.where) for side, found in pairs]
        self.tally.has_images |= any(media.kind == "image" for media, _ in pairs[0][1])
        # One question about two pictures is two prompts.
        read.prompt_key = key_of(repr((read.prompt_key, [media.digest for media, _ in pairs[0][1]])).encode())

    def _for_the_head(self, sequence: Tokens, read: _Read) -> Tokens:
        if self.scored is None:
            return sequence
        ids = sequence.ids.tolist()
        if read.templated:
            is_answered = bool(read.sides[0].examples[0][-1].target)
            scored = self.scored.of_templated(ids) if is_answered else self.scored.of_tokens(ids)
            return scored._replace(media=sequence.media)
        if read.document:
            return self.scored.of_document(ids)
        return self.scored.of_tokens(ids) if read.given else self.scored.of_response(ids)

    def _keep(self, read: _Read, sequences: list[Any]) -> None:
        if self.unknown is not None and any(self.unknown in ids for ids in sequences):
            read.remarks.notices.add(Notice.UNKNOWN_TOKEN)
        self.tally.keep(read.remarks, read.row.where)

    def _sequence_of(self, turns: list[tuple[list[int], list[int]]], templated: bool) -> Uncut:
        ids, spans = list[int](), []
        for context, target in turns:
            ids += context if ids else self._with_one_bos(context, templated)
            spans.append((len(ids), len(ids) + len(target)))
            ids += target
        loss_mask = np.full(len(ids), self.data.train_on == "all")
        for start, end in spans:
            loss_mask[start:end] = True
        loss_mask[:1] = False  # nothing comes before it to predict it from
        return Uncut(
            Tokens(np.array(ids, dtype=np.int32), loss_mask), [start for start, _ in spans], [end for _, end in spans]
        )

    def _given(self, read: _Read) -> Uncut:
        assert read.given
        ids, loss_mask = read.given.ids, read.given.loss_mask & (np.arange(len(read.given.ids)) > 0)
        ends = np.flatnonzero(loss_mask & ~np.append(loss_mask[1:], False)) + 1
        starts = np.flatnonzero(loss_mask & ~np.insert(loss_mask[:-1], 0, False))
        return Uncut(Tokens(ids.astype(np.int32), loss_mask), starts.tolist(), ends.tolist())

    def _within_limit(self, whole: list[tuple[Uncut, ...]], read: _Read) -> list[Sequences]:
        limit, tally = self.data.max_length, self.tally
        if not all(sequence.response_ends for example in whole for sequence in example):
            raise Dropped("no token to train")
        longest = max(len(sequence.tokens.ids) for example in whole for sequence in example)
        ends = [end for example in whole for sequence in example for end in sequence.response_ends]
        skipped = sum(side.skipped for side in read.sides)
        tally.lengths[longest] += 1
        tally.lengths_are_least |= skipped > 0 and len(whole) > 1
        tally.responses += len(ends) + skipped
        if longest <= limit:
            return [tuple(sequence.tokens for sequence in example) for example in whole]
        if self.data.too_long == "refuse":
            raise Refusal(
                f"{read.row.where}: this row has {longest:,} tokens, and data.max_length is {limit:,}.",
                "Raise it, or set data.too_long to cut or drop.",
            )
        if self.data.too_long == "drop":
            tally.responses_cut += len(ends) + skipped
            raise Dropped(too_long.TOO_LONG)
        tally.responses_cut += sum(end > limit for end in ends) + skipped
        kept = [example for example in (self._shorter(example, read) for example in whole) if example]
        if not kept:
            tally.responses_cut += sum(end <= limit for end in ends)  # a pair's other response goes with it
            raise Dropped(too_long.TOO_LONG)
        if not (kept := [example for example in kept if all(sequence.loss_mask.any() for sequence in example)]):
            raise Dropped(too_long.NO_RESPONSE)
        if len(kept[0]) == 2 and np.array_equal(kept[0][0].ids, kept[0][1].ids):
            raise Dropped(too_long.EQUAL_ONCE_CUT)
        tally.truncated += 1
        return kept

    def _shorter(self, example: tuple[Uncut, ...], read: _Read) -> Sequences | None:
        limit, choice = self.data.max_length, self.data.too_long
        media = [each for sequence in example for each in sequence.tokens.media]
        if self.scored and any(each.end >= limit for each in media):  # it would be scored without its image
            return None
        if choice == "shorten" and not media:
            return too_long.shortened(example, limit)
        # A score or a plain text has no answer whose end a cut would take.
        is_plain_text = read.given is not None and read.given.loss_mask[1:].all()
        if choice == "cut" or self.scored or is_plain_text:
            return too_long.cut(example, limit)
        return too_long.whole_responses(example, limit)


def _key_of_given_prompt(given: Tokenised) -> int | None:
    start = int(np.argmax(given.loss_mask))
    return key_of(given.ids[:start].tobytes()) if start > 1 else None


def _prompt_of(laid: RenderedDialogue) -> str:
    turns: list[Turn] = laid.examples[-1]
    return "".join(turn.context + turn.target for turn in turns[:-1]) + turns[-1].context
