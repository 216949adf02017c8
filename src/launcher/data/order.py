"""Which examples make up step k. It depends on the data, the seed and k, and on nothing about the hardware."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from launcher.errors import Refusal
from launcher.spec.schema import Train

_FEW_EPOCHS, _MOST_DRAWN = 1000, 10**7

Indices = NDArray[np.int64]
Mixture = Sequence[tuple[int, float]]
"""For each run of consecutive examples: how many there are, and their weight."""


def permutation(count: int, *seeds: int) -> Indices:
    # NumPy promises that a bit generator's raw stream never changes; it does not for Generator.permutation.
    return np.argsort(np.random.PCG64(list(seeds)).random_raw(count), kind="stable")


class Order:
    """Shuffles and mixes examples for each epoch, and cuts that into steps. Any step can be asked for at any time."""

    def __init__(self, sizes: Sequence[int] | Indices, train: Train, mixture: Mixture = ()) -> None:
        self.sizes = np.asarray(sizes, dtype=np.int64)
        self.train, self.mixture = train, mixture
        self._last_steps: list[int] = []
        self._cached: tuple[int, list[Indices]] = (-1, [])

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_through(0)

    @property
    def total_steps(self) -> int:
        if self.train.steps:
            return self.train.steps
        if self.train.global_batch_size and self.train.counting.counts_steps_by_examples:
            return math.ceil(len(self.sizes) * (self.train.epochs or 1) / self.train.global_batch_size)
        whole, part = divmod(self.train.epochs or 1, 1)
        if not self.train.global_batch_size and whole > max(_FEW_EPOCHS, _MOST_DRAWN / max(len(self.sizes), 1000)):
            raise Refusal(
                f"with train.global_batch_tokens, each epoch must be laid out to count its steps, and {whole:,.0f} "
                "epochs of this data are too many for that.",
                "Give train.steps instead of train.epochs.",
            )
        before = self._steps_through(int(whole) - 1)
        return before + (math.ceil(round(part * (self._steps_through(int(whole)) - before), 9)) if part else 0)

    def step(self, number: int) -> Indices:
        """The examples of a step, counted from 1."""
        if self.train.global_batch_size:
            epoch, index = divmod(number - 1, self.steps_per_epoch)
            return self._batches(epoch)[index]
        while not self._last_steps or self._last_steps[-1] < number:
            self._steps_through(len(self._last_steps))
        epoch = bisect_left(self._last_steps, number)
        return self._batches(epoch)[number - self._steps_through(epoch - 1) - 1]

    def _steps_through(self, epoch: int) -> int:
        if size := self.train.global_batch_size:
            return (epoch + 1) * math.ceil(len(self.sizes) / size)
        while (done := len(self._last_steps)) <= epoch:
            self._last_steps.append(self._steps_through(done - 1) + len(self._batches(done)))
        return self._last_steps[epoch] if epoch >= 0 else 0

    def _batches(self, epoch: int) -> list[Indices]:
        if self._cached[0] != epoch:
            drawn = self._mixed(epoch) if self.mixture else np.arange(len(self.sizes))
            drawn = drawn[self._shuffled(len(drawn), epoch)]
            self._cached = (epoch, np.split(drawn, self._cuts(drawn)))
        return self._cached[1]

    def _shuffled(self, count: int, *stream: int) -> Indices:
        return permutation(count, self.train.seed, *stream) if self.train.shuffle else np.arange(count)

    def _cuts(self, drawn: Indices) -> list[int]:
        if size := self.train.global_batch_size:
            return list(range(size, len(drawn), size))
        through, cuts = np.cumsum(self.sizes[drawn]), [0]
        while cuts[-1] < len(drawn):
            used = through[cuts[-1] - 1] if cuts[-1] else 0
            fitting = int(np.searchsorted(through, used + (self.train.global_batch_tokens or 0), side="right"))
            cuts.append(max(fitting, cuts[-1] + 1))
        return cuts[1:-1]

    def _mixed(self, epoch: int) -> Indices:
        """Each source gives its share of the epoch, going on from where the last epoch left it."""
        weights = np.array([weight for _, weight in self.mixture])
        edges = np.concatenate([[0], np.cumsum(weights) / weights.sum()])
        quotas = np.diff(np.round(edges * len(self.sizes))).astype(np.int64)
        parts, first = [], 0
        for source, ((count, _), quota) in enumerate(zip(self.mixture, quotas, strict=True)):
            lap, offset = divmod(epoch * int(quota), count)
            laps = range(lap, lap + (offset + quota) // count + 1)
            stream = np.concatenate([self._shuffled(count, each, source + 1) for each in laps])
            parts.append(first + stream[offset : offset + quota])
            first += count
        return np.concatenate(parts)
