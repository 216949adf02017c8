"""Splitting plain text into examples of `data.max_length` tokens."""

from collections.abc import Callable, Iterator

import numpy as np

from launcher.data.tokens import Example, Tokens
from launcher.spec.schema import Data


class Windows:
    """By default they overlap by one token, so that each token of a document is a target exactly once."""

    def __init__(self, data: Data, eos: int, with_bos: Callable[[list[int]], list[int]]) -> None:
        self.length, self.eos, self.with_bos = data.max_length, eos, with_bos
        self.stride = data.max_length - 1 if data.windows == "overlap" else data.max_length
        self.joins_documents = data.windows == "joined"
        self._waiting: list[int] = []
        self._is_mid_document = False

    def of(self, ids: list[int], continues: bool) -> Iterator[Example]:
        """`continues` says that more of this document follows."""
        ids = self._waiting + (ids if self._is_mid_document else self.with_bos(ids))
        if not continues and ids[-1:] != [self.eos]:
            ids.append(self.eos)
        self._is_mid_document, start = continues, 0
        while start + self.length <= len(ids):
            yield _window(ids[start : start + self.length])
            start += self.stride
        self._waiting = ids[start:]
        if not continues and not self.joins_documents:
            yield from self.rest()

    def rest(self) -> Iterator[Example]:
        """The window that is not full."""
        waiting, self._waiting = self._waiting, []
        if len(waiting) > 1:
            yield _window(waiting)


def _window(ids: list[int]) -> Example:
    return (Tokens(np.array(ids, dtype=np.int32), np.arange(len(ids)) > 0),)
