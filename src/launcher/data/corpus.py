"""A run's token caches as a training and an evaluation split."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from launcher.data.cache import Summary, TokenCache, is_whole
from launcher.data.fields import quoted
from launcher.data.labels import VERDICTS, class_numbers
from launcher.data.order import permutation
from launcher.errors import Refusal
from launcher.spec.schema import Spec

_AUTO_SHARE, _AUTO_MOST = 0.05, 256
_HELD_OUT_STREAM = 2**32


class Caches(BaseModel, frozen=True):
    train: tuple[str, ...]
    eval: str | None = None

    def exist(self) -> bool:
        return all(is_whole(Path(folder)) for folder in (*self.train, self.eval) if folder)


class Examples(Sequence[Any]):
    """Chosen examples of several caches, numbered as if the caches were one."""

    def __init__(self, caches: list[TokenCache], chosen: NDArray[np.int64]) -> None:
        self.caches, self.chosen = caches, chosen
        self.starts = np.cumsum([0, *map(len, caches)])

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: Any) -> Any:
        number = self.chosen[index]
        cache = int(np.searchsorted(self.starts, number, side="right")) - 1
        return self.caches[cache][int(number - self.starts[cache])]

    def sizes(self, padded: bool = False) -> NDArray[np.int64]:
        return np.concatenate([cache.sizes(padded) for cache in self.caches])[self.chosen]

    def fingerprint(self) -> str:
        digests = "".join(cache.summary.digest for cache in self.caches)
        return hashlib.sha256(digests.encode() + self.chosen.tobytes()).hexdigest()

    def counts(self) -> list[int]:
        """How many come from each cache."""
        return [int(count) for count in np.diff(np.searchsorted(self.chosen, self.starts))]


def eval_count(size: str | float, total: int, held_out: bool) -> int:
    if size == "auto":
        return min(int(total * _AUTO_SHARE), _AUTO_MOST) if held_out else total
    return min(max(1, round(total * float(size))) if 0 < float(size) < 1 else int(size), total)


def _whole_rows(pool: list[TokenCache], count: int, seed: int) -> NDArray[np.int64]:
    """At least `count` examples. A dialogue's examples stay together, as each holds the answers of those before it."""
    rows = np.cumsum(np.concatenate([cache.starts_a_row() for cache in pool])) - 1
    order = permutation(int(rows[-1]) + 1, seed, _HELD_OUT_STREAM)
    sizes = np.bincount(rows)[order]
    return np.flatnonzero(np.isin(rows, order[np.cumsum(sizes) - sizes < count]))


def _is_plain_text(summary: Summary) -> bool:
    all_trained = summary.targets == summary.tokens - summary.examples
    return summary.layout.startswith("text") or (summary.layout.startswith("tokens") and all_trained)


class Corpus:
    def __init__(self, caches: Caches, spec: Spec) -> None:
        self.sources = [TokenCache(Path(folder)) for folder in caches.train]
        pool = [TokenCache(Path(caches.eval))] if caches.eval else self.sources
        available, total = sum(map(len, pool)), sum(map(len, self.sources))
        count = eval_count(spec.eval.size, available, held_out=caches.eval is None)
        chosen = _whole_rows(pool, count, spec.train.seed)
        self.eval = Examples(pool, chosen)
        self.train = Examples(self.sources, np.arange(total) if caches.eval else np.setdiff1d(np.arange(total), chosen))
        if 0 in self.train.counts():
            raise Refusal(
                f"eval.size={spec.eval.size} holds out {len(chosen):,} of {total:,} examples, "
                "and leaves a source with none.",
                "Lower it, or set eval.size=0.",
            )
        self.summaries = [cache.summary for cache in dict.fromkeys([*self.sources, *pool])]
        self.has_dialogues = not all(map(_is_plain_text, self.summaries))
        self.classes, self.label_numbers = self._number_labels(spec)
        weights = [source.weight for source in spec.data.entries if source.weight]
        self.mixture = list(zip(self.train.counts(), weights, strict=True)) if weights else []

    def _number_labels(self, spec: Spec) -> tuple[tuple[str, ...], dict[str, int]]:
        objective = spec.chosen_objective
        if objective.labels != "class":
            return (), {name: index for index, name in enumerate(VERDICTS)}
        trained = [label for cache in self.sources for label in cache.summary.labels]
        classes, numbers = class_numbers(trained, objective.named_classes or self.summaries[0].named_classes)
        if unknown := sorted({label for summary in self.summaries for label in summary.labels} - numbers.keys()):
            raise Refusal(
                f"the data has the labels {quoted(unknown)}, and the classes are {quoted(classes)}.",
                "Mend those rows, or list every class in classify.labels.",
            )
        return classes, numbers

    @property
    def vocabulary(self) -> int:
        return self.summaries[0].vocabulary

    def fingerprint(self) -> str:
        return self.train.fingerprint()
