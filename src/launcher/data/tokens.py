"""Examples as tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.data.tokenised import IGNORED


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


class EncodedRow(NamedTuple):
    """What is held out or trained as one: a dialogue's examples, or one window of a text."""

    examples: list[Example]
    prompt_key: int | None = None
    """None where it has no prompt."""
