"""Examples as tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.data.media.items import Media
from launcher.data.parsing.tokenised import IGNORED
from launcher.data.rows import Origin, Row

Fields = Mapping[str, Any]
"""What a row format keeps of a row beside its tokens, such as its label. Each value is one that JSON can hold."""


class Tokens(NamedTuple):
    """One sequence."""

    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    """True for each token that the model learns to predict. Under a score head, for the one that is scored."""
    shared: int = 0
    """Its first tokens that are those of the sequence before it, as a prompt is. A pack holds them only once."""
    media: tuple[Media, ...] = ()
    """Its images and recordings, each with the place of its tokens."""

    def labels(self) -> NDArray[np.int64]:
        return np.where(self.loss_mask, self.ids, IGNORED).astype(np.int64)

    def without_media(self) -> "Tokens":
        return Tokens(self.ids[self.is_text], self.loss_mask[self.is_text]) if self.media else self

    @property
    def is_text(self) -> NDArray[np.bool_]:
        """False for the tokens of its images and recordings, which can be no targets."""
        mask = np.ones(len(self.ids), np.bool_)
        for each in self.media:
            mask[each.start : each.end] = False
        return mask

    @property
    def response_start(self) -> int:
        """Where the last run of trained tokens begins."""
        return int(np.flatnonzero(self.loss_mask[1:] & ~self.loss_mask[:-1])[-1]) + 1


@dataclass(frozen=True)
class Example:
    """What a step counts as one, and what is never split between micro-batches."""

    sequences: tuple[Tokens, ...]
    """One, the chosen and the rejected, or rollouts of one prompt."""
    fields: Fields = field(default_factory=dict)
    origin: Origin | None = field(default=None, compare=False)

    @property
    def size(self) -> int:
        return sum(len(sequence.ids) - sequence.shared for sequence in self.sequences)


class EncodedRow(NamedTuple):
    """What is held out or trained as one: a dialogue's examples, or one window of a text."""

    examples: list[Example]
    row: Row
    """For a window of joined documents, the one in which it ends."""
    prompt_key: int | None = None
    """None where it has no prompt."""
