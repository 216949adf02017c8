"""Splitting plain text into examples of `data.max_length` tokens."""

from collections.abc import Callable, Iterator

import numpy as np

from launcher.data.examples import Example, Fields, Tokens
from launcher.errors import Refusal
from launcher.spec.schema import Data


class Windows:
    """Cuts documents into examples. By default these overlap by one token, so that each is a target exactly once."""

    def __init__(self, data: Data, eos: int, with_bos: Callable[[list[int]], list[int]]) -> None:
        self.length, self.eos, self.with_bos = data.max_length, eos, with_bos
        self.stride = data.max_length - 1 if data.windows == "overlap" else data.max_length
        self.joins_documents = data.windows == "joined"
        self._waiting: list[int] = []
        self._is_mid_document = False
        self._fields: Fields = {}

    def of(self, ids: list[int], continues: bool, fields: Fields) -> Iterator[Example]:
        """`continues` says that more of this document follows."""
        if self._waiting and fields != self._fields:
            raise Refusal("data.windows=joined would put rows with different fields into one example.", "Use overlap.")
        self._fields = fields
        ids = self._waiting + (ids if self._is_mid_document else self.with_bos(ids))
        if not continues and ids[-1:] != [self.eos]:
            ids.append(self.eos)
        self._is_mid_document, start = continues, 0
        while start + self.length <= len(ids):
            yield self._window(ids[start : start + self.length])
            start += self.stride
        self._waiting = ids[start:]
        if not continues and not self.joins_documents:
            yield from self.rest()

    def end(self) -> Iterator[Example]:
        """When no more rows follow. In a stream, that may be in the middle of a document."""
        self._is_mid_document = False
        return self.rest()

    def rest(self) -> Iterator[Example]:
        """The window that is not full."""
        waiting, self._waiting = self._waiting, []
        if len(waiting) > 1:
            yield self._window(waiting)

    def _window(self, ids: list[int]) -> Example:
        return Example((Tokens(np.array(ids, dtype=np.int32), np.arange(len(ids)) > 0),), self._fields)
