"""How one step's examples are split over ranks and micro-batches. Every rank works out the same answer alone."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from launcher.data.order import Indices

_MOST_SWAPS = 16
_SWAPS_UP_TO = 64  # examples a rank; with more, the greedy split is already even


def _halved_until(count: int, batches: list[list[int]]) -> list[list[int]]:
    """Real work in smaller pieces costs less than a filler, so the fullest batch is halved until there are enough."""
    by_length = [(-len(batch), index) for index, batch in enumerate(batches)]
    heapq.heapify(by_length)
    while len(batches) < count:
        _, fullest = heapq.heappop(by_length)
        batches.append([batches[fullest].pop() for _ in range(len(batches[fullest]) // 2)])
        for changed in (fullest, len(batches) - 1):
            heapq.heappush(by_length, (-len(batches[changed]), changed))
    return batches


@dataclass(frozen=True)
class MicroBatcher:
    """Deals examples to ranks by their speed, and packs each share into micro-batches. It sees only their sizes."""

    sizes: Indices
    """The room that each example takes."""
    speeds: Sequence[float]
    """Each rank's, relative to the others'. That is also its share of the tokens."""
    budgets: Sequence[int]
    """Each rank's most tokens in one micro-batch."""
    pads: bool

    def split(self) -> list[list[list[int]]]:
        """For each rank, equally many micro-batches. An empty one calls for a filler."""
        packed = [self._pack(share, budget) for share, budget in zip(self._deal(), self.budgets, strict=True)]
        count = max(map(len, packed))
        return [_halved_until(count, batches or [[]]) if count else [] for batches in packed]

    def _deal(self) -> list[list[int]]:
        """Longest first, each to the rank that would finish it soonest; then swaps that shorten the slowest rank."""
        speeds = np.asarray(self.speeds, dtype=np.float64)
        loads = np.zeros(len(speeds))
        shares: list[list[int]] = [[] for _ in speeds]
        for example in np.argsort(-self.sizes, kind="stable").tolist():
            rank = int(np.argmin((loads + self.sizes[example]) / speeds))
            shares[rank].append(example)
            loads[rank] += self.sizes[example]
        for _ in range(_MOST_SWAPS if len(self.sizes) <= _SWAPS_UP_TO * len(speeds) else 0):
            slow, fast = int(np.argmax(loads / speeds)), int(np.argmin(loads / speeds))
            if slow == fast or not shares[fast]:
                break
            moved = self.sizes[shares[slow]][:, None] - self.sizes[shares[fast]][None, :]
            finish = np.maximum((loads[slow] - moved) / speeds[slow], (loads[fast] + moved) / speeds[fast])
            give, take = map(int, np.unravel_index(np.argmin(finish), finish.shape))
            if finish[give, take] >= loads[slow] / speeds[slow]:
                break
            shares[slow][give], shares[fast][take] = shares[fast][take], shares[slow][give]
            loads[slow] -= moved[give, take]
            loads[fast] += moved[give, take]
        return shares

    def _pack(self, share: list[int], budget: int) -> list[list[int]]:
        """Best fit, longest first."""
        batches: list[list[int]] = []
        rooms: list[tuple[int, int]] = []  # sorted, each with its batch's index
        for example in sorted(share, key=lambda index: -self.sizes[index]):
            size = int(self.sizes[example])
            if (at := bisect_left(rooms, (size,))) < len(rooms):
                room, index = rooms.pop(at)
            else:
                room, index = budget, len(batches)
                batches.append([])
            batches[index].append(example)
            taken = int(self.sizes[batches[index][0]]) if self.pads else size
            if room - taken >= (taken if self.pads else 1):  # with padding, each example takes what the first does
                insort(rooms, (room - taken, index))
        return batches

    def worst_case(self, rank: int, most_examples: int) -> list[int]:
        """The fullest micro-batch that this rank could get, with the longest examples in it."""
        by_size = np.argsort(-self.sizes, kind="stable")
        descending = -self.sizes[by_size]
        batch, room, at = [int(by_size[0])], self.budgets[rank] + int(descending[0]), 0
        while len(batch) < most_examples and (not self.pads or room >= -descending[0]):
            at = max(at + 1, int(np.searchsorted(descending, -room)))
            if at >= len(by_size):
                break
            batch.append(int(by_size[at]))
            room += int(descending[0 if self.pads else at])
        return batch
