"""Decoding the media of the next few micro-batches in threads, while the device works on this one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from launcher.data.media.items import Media
from launcher.data.media.processing import Processed

AHEAD = {"cuda": 4, "cpu": 1}
"""Micro-batches. On a CPU, decoding takes from the cores that train."""

Key = tuple[Media, ...]


class ReadAhead:
    """Tell it what to `expect`, in order, and then `take` each. Only a few are ever held decoded."""

    def __init__(self, process: Callable[[Key], Processed], ahead: int) -> None:
        self.process, self.ahead, self.pool = process, ahead, ThreadPoolExecutor(ahead, "decoding")
        self.expected: dict[Key, None] = {}
        self.started: dict[Key, Future[Processed]] = {}

    def expect(self, key: Key) -> None:
        self.expected.setdefault(key)

    def take(self, key: Key) -> Processed:
        self.expect(key)
        order = list(self.expected)
        upcoming = order[order.index(key) :][: self.ahead + 1]
        for each in upcoming:
            if each not in self.started:
                self.started[each] = self.pool.submit(self.process, each)
        # An evaluation comes between two steps, and leaves the next step's waiting.
        for each in [each for each in self.started if each not in upcoming][self.ahead :]:
            self.started.pop(each).cancel()
        del self.expected[key]
        return self.started.pop(key).result()
