"""Counting what became of the rows, so that nothing in them is lost without a word."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum


class Notice(Enum):
    """Each follows a count of rows."""

    TRAILING = "messages after the last trained turn are left out, as nothing answers them"
    OPENING = "the assistant speaks before there is a prompt, and that turn is not trained"
    BLANK = "a user's message is blank"
    WEIGHT = "a turn's weight is neither 0 nor 1, and it is trained like any other"
    NOT_ASSISTANT = "a turn that is not the assistant's is marked to be trained, and is not"
    SYSTEM_TWICE = "the system field is left out, as the messages have a system prompt of their own"
    PROMPT_TWICE = "the prompt is left out, as the response is a whole dialogue with a prompt of its own"
    PROMPT_REPEATED = "chosen and rejected both repeat the prompt, which is there only once in the example"
    PROMPT_QUOTED = "a response starts with its prompt, and is trained to repeat it"
    SHARED_START = "there is no prompt, so the start that chosen and rejected share is taken, with no chat template"
    COMPLETED = "the messages end with no answer, so the answer in the field beside them is trained"
    SPELLED_MESSAGES = "the response spells out a list of messages, and is trained as that text, as its prompt is plain"
    LABEL_ZERO = "the label is 0, and the row is trained, as only a label of false marks a bad answer"
    REASONING_UNOPENED = "an answer has </think> with no opening tag, and what is before that is taken as reasoning"
    REJECTED = "only the chosen response is trained; objective=dpo would use the rejected one too"
    SYSTEM_MOVED = "the template has no system role, so the system prompt opens the first user turn"
    TOOLS = "the template leaves out the definitions of the tools"
    SHORTENED = "the template leaves out part of an untrained message, as it would at inference"
    TRIMMED = "the template trims the indent of an answer's first line"
    BESIDE_CALL = "the template leaves out the text beside a tool call"
    REASONING_WRITTEN = "the template does not write the reasoning, so it is trained in <think> tags before the answer"
    REASONING_OFF = "the template leaves no room for reasoning, so it is not trained"
    REASONING_UNSEEN = "the template leaves out the reasoning of untrained turns, as it would at inference"
    REASONING_CLOSED = "the template opens reasoning and the answer has none, so it is trained to close that at once"
    SPLIT = "the template writes a turn differently once it is past, so the dialogue became several examples"
    END_ADDED = "the template has no token to end a turn, so EOS is added"
    UNKNOWN_TOKEN = "the tokenizer has no token for some characters, which become its unknown token"


@dataclass
class Remarks:
    """About one row. They count only if it is kept."""

    notices: set[Notice] = field(default_factory=set)
    unused_fields: set[str] = field(default_factory=set)
    as_tokens: set[str] = field(default_factory=set)
    """Names of special tokens that the row spells out, and that became those tokens."""
    as_text: set[str] = field(default_factory=set)


@dataclass
class Tally:
    """The counts for one source, from which its notices are written."""

    rows: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    notices: Counter[Notice] = field(default_factory=Counter)
    first_seen: dict[Notice | str, str] = field(default_factory=dict)
    """Where each notice and each reason to drop a row first applied."""
    unused_fields: Counter[str] = field(default_factory=Counter)
    as_tokens: Counter[str] = field(default_factory=Counter)
    as_text: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)
    """Rows by the tokens in their longest example, before any cut."""
    lengths_are_least: bool = False
    """Turns far past the limit are not laid out, and where each is an example, one of them may be the longest."""
    has_images: bool = False
    truncated: int = 0
    responses: int = 0
    responses_cut: int = 0

    def drop(self, reason: str, where: str) -> None:
        self.dropped[reason] += 1
        self.first_seen.setdefault(reason, where)

    def keep(self, remarks: Remarks, where: str) -> None:
        for notice in remarks.notices:
            self.notices[notice] += 1
            self.first_seen.setdefault(notice, where)
        for counter, names in (
            (self.unused_fields, remarks.unused_fields),
            (self.as_tokens, remarks.as_tokens),
            (self.as_text, remarks.as_text),
        ):
            for name in names:
                counter[name] += 1
