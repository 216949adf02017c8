"""From rows to tokens, with a mark on each token that carries loss."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.data.chat import Laid, Templated, Untemplated
from launcher.data.dialogue import Call, Dialogue, Document, Message, Tokenised
from launcher.data.fields import is_empty
from launcher.data.reading import Reader
from launcher.data.rows import Dropped, Row
from launcher.data.special_tokens import SpecialTokens, in_strings, unmarked
from launcher.data.tally import Notice, Remarks, Tally
from launcher.data.tokenise import Tokeniser, Turn
from launcher.data.tokenised import IGNORED
from launcher.errors import Refusal
from launcher.models.scores import appended_tokens, pad_token
from launcher.spec.schema import Spec

_BATCH_CHARACTERS = 2**18


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    def labels(self) -> NDArray[np.int64]:
        return np.where(self.trained, self.ids, IGNORED).astype(np.int64)

    @property
    def response_start(self) -> int:
        """Where the last run of trained tokens begins."""
        return int(np.flatnonzero(self.trained[1:] & ~self.trained[:-1])[-1]) + 1


class Labelled(tuple[Tokens, ...]):
    """An example with its row's label."""

    label: str

    @classmethod
    def of(cls, example: "Example", label: str) -> "Labelled":
        (labelled := cls(example)).label = label
        return labelled


Example = tuple[Tokens, ...]
"""One sequence, or the chosen and the rejected."""


class _Sequence(NamedTuple):
    """Before any cut."""

    tokens: Tokens
    response_ends: list[int]


@dataclass
class _Read:
    """A row that waits for its batch to be tokenised."""

    where: str
    remarks: Remarks
    document: Document | None = None
    given: Tokenised | None = None
    label: str | None = None
    sides: list[Laid] = field(default_factory=list)
    """The dialogue, or the chosen and the rejected."""

    def size(self) -> int:
        turns = [turn for side in self.sides for example in side.examples for turn in example]
        size = sum(len(turn.context) + len(turn.target) for turn in turns)
        return size + (len(self.document.text) if self.document else 0) + (len(self.given.ids) if self.given else 0)


class Encoder:
    def __init__(self, tokenizer: Any, spec: Spec, stops: list[str] | None = None) -> None:
        self.data, self.vocabulary = spec.data, len(tokenizer)
        self.added_tokens = {index: token for token, index in tokenizer.get_added_vocab().items()}
        self.templated = bool(tokenizer.chat_template)
        self.chat: Templated | Untemplated = Untemplated(tokenizer.eos_token)
        if self.templated:
            self.chat = Templated(tokenizer, spec.model.template_args, stops or [tokenizer.eos_token])
        self.special = SpecialTokens(tokenizer, self.chat.framing)
        self.tokeniser = Tokeniser(tokenizer, self.special)
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int = tokenizer.eos_token_id
        self.adds_bos = self.bos is not None and tokenizer("a")["input_ids"][0] == self.bos
        # Some tokenizers name another special token as the unknown one, and never need it.
        is_needed = tokenizer.unk_token_id in self.tokeniser.text("\U00010400\u0f00")
        self.unknown: int | None = tokenizer.unk_token_id if is_needed else None
        self.tally = Tally()
        self._unfinished: list[int] = []
        self.scores, self.pad = spec.chosen_objective.scores, pad_token(tokenizer)
        self.appended = appended_tokens(tokenizer) if self.scores else []
        self.closing = self._after_last_answer(tokenizer, spec) if self.scores and self.templated else []

    def _after_last_answer(self, tokenizer: Any, spec: Spec) -> list[int]:
        """What the template writes after the end token. A score is asked for on the finished dialogue."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
        ids = self.tokeniser.text(tokenizer.apply_chat_template(turns, tokenize=False, **spec.model.template_args))
        last = max((at for at, token in enumerate(ids) if token in self.added_tokens), default=len(ids))
        return ids[last + 1 :]

    def _scored(self, ids: Any, read: _Read) -> Tokens:
        """Only the token that transformers takes the score from is marked: the last that is not padding."""
        limit, ids = self.data.max_length, [*ids, *self.closing] if read.sides else list(ids)
        # A template's text is tokenised with no additions. To any other, the tokenizer appends its own, even if cut.
        is_plain = read.document or (read.sides and not self.templated)
        if is_plain and self.appended and (read.document or ids[-len(self.appended) :] != self.appended):
            ids = ids[: limit - len(self.appended)] + self.appended
        ids = np.array(ids[:limit], dtype=np.int32)
        return Tokens(ids, np.arange(len(ids)) == max(np.flatnonzero(ids != self.pad), default=0))

    def prompt(self, text: str, as_dialogue: bool) -> list[int]:
        """Tokens to generate from, laid out as in training."""
        wrapped = as_dialogue and self.templated
        text = self._spelled(text, Remarks(), wrapped)
        shown = self.chat.prompt([Message("user", text)]) if as_dialogue else text
        return self._with_one_bos(self.tokeniser.text(shown), wrapped)

    def _with_one_bos(self, ids: list[int], templated: bool) -> list[int]:
        if ids[:2] == [self.bos, self.bos]:
            return ids[1:]
        # A template that leaves BOS out does so on purpose: chat inference tokenises its text with no additions.
        needed = self.adds_bos and not templated and ids[:1] != [self.bos]
        return [self.bos, *ids] if needed and self.bos is not None else ids

    def encode(self, rows: Iterable[Row], reader: Reader) -> Iterator[list[Example]]:
        """The examples of each dialogue together, and each window of a text by itself."""
        batch, size = list[_Read](), 0
        for row in rows:
            self.tally.rows += 1
            try:
                batch.append(self._read(row, reader))
            except Dropped as reason:
                self.tally.drop(str(reason), row.where)
                continue
            if (size := size + batch[-1].size()) > _BATCH_CHARACTERS:
                yield from self._encode_batch(batch)
                batch, size = [], 0
        yield from self._encode_batch(batch)

    def _read(self, row: Row, reader: Reader) -> _Read:
        read = _Read(row.where, Remarks())
        row, read.label = reader.split_label(row)
        for content in reader.read(row, read.remarks):
            if isinstance(content, Document):
                read.document = replace(content, text=self._spelled(content.text, read.remarks, wrapped=False))
            elif isinstance(content, Tokenised):
                read.given = content
            else:
                try:
                    read.sides.append(self._lay_out(content, read.remarks))
                except Refusal as refusal:
                    raise Refusal(f"{row.where}: {refusal.problem}", *refusal.details) from None
        if len(read.sides) == 2 and any(len(side.examples) > 1 for side in read.sides):
            raise Dropped("a response of several turns, which the template cannot write as one sequence")
        return read

    def _spelled(self, text: str, remarks: Remarks, wrapped: bool) -> str:
        """With special tokens' names marked where they are to stay text. `wrapped` is for a template's prompt."""
        if not (names := self.special.found_in(text)):
            return text
        as_text = wrapped if self.data.special_tokens == "auto" else self.data.special_tokens == "text"
        (remarks.as_text if as_text else remarks.as_tokens).update(names)
        return self.special.marked(text) if as_text else text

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

    def _lay_out(self, dialogue: Dialogue, remarks: Remarks) -> Laid:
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

    def _encode_batch(self, batch: list[_Read]) -> Iterator[list[Example]]:
        documents = iter(self.tokeniser.texts([read.document.text for read in batch if read.document]))
        turns = self.tokeniser.turns([example for read in batch for side in read.sides for example in side.examples])
        for read in batch:
            if read.document and not self.scores:
                ids = next(documents)
                self._keep(read, [ids])
                yield from ([window] for window in self._windows(ids, read.document.continues))
                continue
            sides = [[self._joined(next(turns)) for _ in side.examples] for side in read.sides]
            if read.document:
                ids = self._with_one_bos(next(documents), templated=False)
                sides = [[_Sequence(Tokens(np.array(ids, np.int32), np.ones(len(ids), np.bool_)), [len(ids)])]]
            whole: list[tuple[_Sequence, ...]] = list(zip(*sides, strict=True)) if sides else [(self._given(read),)]
            try:
                examples = self._within_limit(whole, read)
            except Dropped as reason:
                self.tally.drop(str(reason), read.where)
                continue
            self._keep(read, [sequence.ids for example in examples for sequence in example])
            if self.scores:
                examples = [tuple(self._scored(each.ids, read) for each in example) for example in examples]
            yield examples if read.label is None else [Labelled.of(example, read.label) for example in examples]

    def _keep(self, read: _Read, sequences: list[Any]) -> None:
        if self.unknown is not None and any(self.unknown in ids for ids in sequences):
            read.remarks.notices.add(Notice.UNKNOWN_TOKEN)
        self.tally.keep(read.remarks, read.where)

    def _joined(self, turns: list[tuple[list[int], list[int]]]) -> _Sequence:
        ids, spans = list[int](), []
        for context, target in turns:
            ids += context if ids else self._with_one_bos(context, self.templated)
            spans.append((len(ids), len(ids) + len(target)))
            ids += target
        trained = np.full(len(ids), self.data.train_on == "all")
        for start, end in spans:
            trained[start:end] = True
        trained[:1] = False  # nothing comes before it to predict it from
        return _Sequence(Tokens(np.array(ids, dtype=np.int32), trained), [end for _, end in spans])

    def _given(self, read: _Read) -> _Sequence:
        assert read.given
        ids, trained = read.given.ids, read.given.trained & (np.arange(len(read.given.ids)) > 0)
        if (outside := ids[(ids < 0) | (ids >= self.vocabulary)]).size:
            raise Refusal(
                f"{read.where}: the token {outside[0]} is not among the model's {self.vocabulary:,}.",
                "The rows were made with another tokenizer. Tokenise them with this model's, or give the text.",
            )
        ends = np.flatnonzero(trained & ~np.append(trained[1:], False)) + 1
        return _Sequence(Tokens(ids.astype(np.int32), trained), ends.tolist())

    def _within_limit(self, whole: list[tuple[_Sequence, ...]], read: _Read) -> list[Example]:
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
                f"{read.where}: this row has {longest:,} tokens, and data.max_length is {limit:,}.",
                "Raise it, or set data.too_long to cut or drop.",
            )
        if self.data.too_long == "drop":
            tally.responses_cut += len(ends) + skipped
            raise Dropped("more tokens than data.max_length")
        tally.responses_cut += sum(end > limit for end in ends) + skipped
        cut = [tuple(Tokens(ids[:limit], trained[:limit]) for (ids, trained), _ in example) for example in whole]
        if not (kept := [example for example in cut if all(sequence.trained.any() for sequence in example)]):
            raise Dropped("no response within data.max_length")
        tally.truncated += 1
        return kept

    def _windows(self, ids: list[int], continues: bool) -> Iterator[Example]:
        """Windows overlap by one token, so that each token of a document is a target exactly once."""
        ids = self._unfinished + ids if self._unfinished else self._with_one_bos(ids, templated=False)
        if not continues and ids[-1:] != [self.eos]:
            ids.append(self.eos)
        self._unfinished = []
        for start in range(0, len(ids), self.data.max_length - 1):
            window = ids[start : start + self.data.max_length]
            if continues and len(window) < self.data.max_length:
                self._unfinished = window
            elif len(window) > 1:
                yield (Tokens(np.array(window, dtype=np.int32), np.arange(len(window)) > 0),)


def _prompt_of(laid: Laid) -> str:
    turns: list[Turn] = laid.examples[-1]
    return "".join(turn.context + turn.target for turn in turns[:-1]) + turns[-1].context
