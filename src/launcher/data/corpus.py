"""A run's token caches as a training and an evaluation split."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from launcher.data import held_out
from launcher.data.cache import Summary, TokenCache, is_whole
from launcher.data.formats import row_format_of
from launcher.data.schema import Streamed
from launcher.errors import Refusal
from launcher.spec.schema import Spec

_AUTO_SHARE, _AUTO_MOST = 0.05, 256


class Caches(BaseModel, frozen=True):
    """The folders of a run's token caches: one for each source, and one for named evaluation data."""

    train: tuple[str, ...]
    eval: str | None = None
    streams: tuple[Streamed, ...] = ()
    """Where the sources are streamed, and their caches hold only the first rows."""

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
        cache = self.source_of(index)
        return self.caches[cache][int(self.chosen[index] - self.starts[cache])]

    def source_of(self, index: int) -> int:
        """Which of the caches holds an example."""
        return int(np.searchsorted(self.starts, self.chosen[index], side="right")) - 1

    def sizes(self, padded: bool = False) -> NDArray[np.int64]:
        return np.concatenate([cache.sizes(padded) for cache in self.caches])[self.chosen]

    def keys(self) -> held_out.Keys:
        return np.concatenate([cache.keys() for cache in self.caches])[self.chosen]

    def starts_a_row(self) -> NDArray[np.bool_]:
        rows = np.cumsum(np.concatenate([cache.starts_a_row() for cache in self.caches]))[self.chosen]
        return np.diff(rows, prepend=0) > 0

    def field_counts(self, name: str) -> Counter[Any]:
        """How many have each value of a field."""
        counts = Counter[Any]()
        for cache, start in zip(self.caches, self.starts, strict=False):
            own = self.chosen[(self.chosen >= start) & (self.chosen < start + len(cache))] - start
            counts.update(cache.field_counts(name, own))
        return counts

    def fingerprint(self) -> str:
        digests = "".join(cache.summary.digest for cache in self.caches)
        return hashlib.sha256(digests.encode() + self.chosen.tobytes()).hexdigest()

    def counts(self) -> list[int]:
        """How many come from each cache."""
        return [int(count) for count in np.diff(np.searchsorted(self.chosen, self.starts))]


def _whole(caches: list[TokenCache]) -> Examples:
    return Examples(caches, np.arange(sum(map(len, caches))))


def eval_count(spec: Spec, total: int, is_held_out: bool) -> int:
    size = spec.eval.size
    if size == "auto":
        return min(int(total * _AUTO_SHARE), _AUTO_MOST) if is_held_out else total
    return min(max(1, spec.train.counting.rounded(total * size)) if 0 < size < 1 else int(size), total)


def _is_plain_text(summary: Summary) -> bool:
    all_trained = summary.targets == summary.tokens - summary.examples
    return summary.layout.startswith("text") or (summary.layout.startswith("tokens") and all_trained)


class Corpus:
    """The examples to train on and to evaluate on, as the recipe divides them."""

    def __init__(self, caches: Caches, spec: Spec) -> None:
        self.streams = caches.streams
        paths = [source.path or "" for source in spec.data.entries]
        self.sources = [TokenCache(Path(folder), path) for folder, path in zip(caches.train, paths, strict=True)]
        named = [TokenCache(Path(caches.eval), spec.eval.path or paths[0])] if caches.eval else []
        self.all_training, self.all_evaluation = _whole(self.sources), _whole(named or self.sources)
        self.summaries = [cache.summary for cache in (*self.sources, *named)]
        self.vocabulary = spec.model.embedding_rows(self.summaries[0].vocabulary)
        self.has_dialogues = not all(map(_is_plain_text, self.summaries))
        self.left_out = Counter[str]()
        """Examples of the sources that are neither trained nor held out, by the reason."""
        selected = self._selected(spec)
        self.train, self.eval = self._beside_named(selected, spec) if named else self._holding_out(selected, spec)
        weights = [source.weight for source in spec.data.entries if source.weight]
        if weights and spec.data.weigh_by == "tokens":  # a source of long examples then gives fewer
            each_source = np.split(self.train.sizes(), np.cumsum(self.train.counts())[:-1])
            weights = [weight / float(sizes.mean()) for weight, sizes in zip(weights, each_source, strict=True)]
        self.mixture = list(zip(self.train.counts(), weights, strict=True)) if weights else []
        self.row_format = row_format_of(spec)
        self.row_format.survey(self)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.row_format.classes

    def _selected(self, spec: Spec) -> Examples:
        everything = self.all_training
        unwanted = {"shorter than data.min_length": everything.sizes() < spec.data.min_length}
        if spec.data.deduplicate:
            unwanted["duplicates"] = held_out.are_duplicates(everything.starts_a_row(), everything.keys())
        self.left_out.update({reason: int(marks.sum()) for reason, marks in unwanted.items() if marks.any()})
        selected = Examples(self.sources, np.flatnonzero(~np.logical_or.reduce(list(unwanted.values()))))
        if 0 in (counts := selected.counts()):
            path = spec.data.entries[counts.index(0)].path
            raise Refusal(f"the examples of {path} are all {' or '.join(self.left_out)}, so none is left to train on.")
        return selected

    def _holding_out(self, selected: Examples, spec: Spec) -> tuple[Examples, Examples]:
        """The evaluation examples are drawn from the training data."""
        count = eval_count(spec, len(selected), is_held_out=True)
        keys = selected.keys() if spec.eval.keep_apart else None
        drawn = held_out.draw(selected.starts_a_row(), keys, count, spec.train.seed)
        evaluation = Examples(self.sources, selected.chosen[drawn])
        train = Examples(self.sources, np.setdiff1d(selected.chosen, evaluation.chosen))
        if 0 in train.counts():
            raise Refusal(
                f"eval.size={spec.eval.size} holds out {len(evaluation):,} of {len(selected):,} examples, "
                "and leaves a source with none.",
                "Lower it, or set eval.size=0.",
            )
        return train, evaluation

    def _beside_named(self, selected: Examples, spec: Spec) -> tuple[Examples, Examples]:
        """The evaluation has data of its own, whose prompts leave the training data."""
        named = self.all_evaluation
        count = eval_count(spec, len(named), is_held_out=False)
        evaluation = Examples(named.caches, held_out.draw(named.starts_a_row(), None, count, spec.train.seed))
        if not spec.eval.keep_apart:
            return selected, evaluation
        repeated = held_out.repeats_evaluation(selected.keys(), named.keys())
        train = Examples(self.sources, selected.chosen[~repeated])
        if repeated.any():
            self.left_out["in the evaluation data by their prompt"] = int(repeated.sum())
        if 0 in (counts := train.counts()):
            raise Refusal(
                f"every row of {spec.data.entries[counts.index(0)].path} is in the evaluation data too, so nothing of "
                "it is left to train on.",
                "Name other data with eval.path, or unset it to hold out a share: ~eval.path ~eval.split",
                "To evaluate on rows that are trained, set eval.keep_apart=false.",
            )
        return train, evaluation

    def fingerprint(self) -> str:
        return self.train.fingerprint() + "".join(each.fingerprint for each in self.streams)
