"""What a row says, apart from how its file spells it and how a template lays it out."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.media.items import Attachment


@dataclass(frozen=True)
class Call:
    """A tool call in an assistant's message."""

    name: str
    arguments: Any
    """An object, or the text itself where that is not JSON."""
    id: str | None = None
    as_saved: Any = None
    """The arguments as the row has them."""


@dataclass(frozen=True)
class Message:
    """One turn of a dialogue. `trained` says whether it is in the loss mask."""

    role: str
    content: str
    """Without the reasoning."""
    reasoning: str = ""
    inline: str = ""
    """The reasoning with its tags, where the row has it at the start of the content."""
    calls: tuple[Call | dict[str, Any], ...] = ()
    """A call in no known shape goes to the template as it is."""
    trained: bool = False
    extras: dict[str, Any] = field(default_factory=dict)
    """Other fields, such as `name`, for the template to use."""
    media: tuple[Attachment, ...] = ()
    """Its images and recordings. The content has a `MARKER` at the place of each."""

    def without_reasoning(self) -> "Message":
        return replace(self, reasoning="", inline="")

    @property
    def tagged_reasoning(self) -> str:
        return self.inline or (self.reasoning and f"<think>\n{self.reasoning}\n</think>\n\n")


@dataclass(frozen=True)
class Dialogue:
    """Messages that are to go through the chat template, with the tools that they may call."""

    messages: list[Message]
    """The last one is trained."""
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Unanswered:
    """Messages that wait for the model's own turn."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Document:
    """Plain text. `continues` says that the next row has more of it."""

    text: str
    continues: bool = False


@dataclass(frozen=True)
class Continuation:
    """A text that is trained from some point on, as it stands and with no chat template."""

    prompt: str
    response: str


@dataclass(frozen=True)
class Retrieval:
    """A query, a text that it is to find, and any that it is not to."""

    anchor: str
    positive: str
    negatives: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tokenised:
    """A row that came as tokens, and is trained as it stands."""

    ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
