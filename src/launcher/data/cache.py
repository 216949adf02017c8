"""The token cache: flat arrays on disk, memory-mapped by every rank."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from launcher.data.held_out import Keys, key_of
from launcher.data.tokens import EncodedRow, Example, Labelled, Tokens

CACHE_FORMAT = 1
READING = 3
"""Raised whenever the same rows and settings come to give other tokens."""


class Summary(BaseModel):
    format: int = CACHE_FORMAT
    reading: int = 1
    layout: str = ""
    rows: int = 0
    dropped: dict[str, int] = {}
    truncated: int = 0
    examples: int = 0
    sequences_per_example: int = 1
    tokens: int = 0
    targets: int = 0
    longest: int = 0
    """Tokens in the longest sequence."""
    special_tokens: dict[int, str] = {}
    """The tokenizer's added tokens that occur."""
    vocabulary: int = 0
    digest: str = ""
    """Of the tokens themselves: files that differ only in how they were saved share it."""
    notices: tuple[str, ...] = ()
    """What did not reach the tokens as it stands in the files."""
    later_examples: int = 0
    """Those that are not the first of their dialogue. If there are any, the file `later` says which."""
    labels: tuple[str, ...] = ()
    """In the order in which they first occur. If there are any, the file `labels` has each example's."""
    named_classes: tuple[str, ...] = ()
    """As the data set itself lists them."""
    has_keys: bool = False
    """Whether the file `keys` says which examples share a prompt."""


def _with_keys(rows: Iterable[EncodedRow]) -> Iterator[tuple[int, Example, bytes]]:
    """Each example with its place in its row."""
    for row in rows:
        ids = b"".join(sequence.ids.tobytes() for example in row.examples for sequence in example)
        tokens = key_of(ids + getattr(row.examples[0], "label", "").encode())
        keys = np.array([tokens if row.prompt_key is None else row.prompt_key, tokens], dtype=np.uint64).tobytes()
        yield from ((place, example, keys) for place, example in enumerate(row.examples))


def write_tokens(folder: Path, rows: Iterable[EncodedRow], added_tokens: dict[int, str]) -> Summary:
    summary, digest = Summary(reading=READING, has_keys=True), hashlib.sha256()
    numbers: dict[str, int] = {}
    seen = np.zeros(max(added_tokens, default=0) + 2, dtype=np.bool_)
    with (
        (folder / "ids").open("wb") as ids,
        (folder / "trained").open("wb") as trained,
        (folder / "ends").open("wb") as ends,
        (folder / "later").open("wb") as later,
        (folder / "labels").open("wb") as labels,
        (folder / "keys").open("wb") as keys,
    ):
        for place, example, row_keys in _with_keys(rows):
            keys.write(row_keys)
            if place:
                later.write(np.int64(summary.examples).tobytes())
                summary.later_examples += 1
            if isinstance(example, Labelled):
                labels.write(np.int32(numbers.setdefault(example.label, len(numbers))).tobytes())
                digest.update(example.label.encode() + b"\0")
            summary.examples += 1
            summary.sequences_per_example = len(example)
            for sequence in example:
                summary.tokens += len(sequence.ids)
                summary.targets += int(np.count_nonzero(sequence.trained))
                summary.longest = max(summary.longest, len(sequence.ids))
                seen[np.minimum(sequence.ids, len(seen) - 1)] = True
                for file, array in ((ids, sequence.ids), (trained, sequence.trained), (ends, np.int64(summary.tokens))):
                    file.write(content := array.tobytes())
                    digest.update(content)
    summary.digest, summary.labels = digest.hexdigest(), tuple(numbers)
    summary.special_tokens = {index: token for index, token in added_tokens.items() if seen[index]}
    return summary


def is_whole(folder: Path) -> bool:
    """Scratch file systems purge old files one by one, and leave their folders."""
    try:
        summary = Summary.model_validate_json((folder / "summary.json").read_bytes())
        sequences = summary.examples * summary.sequences_per_example
        sizes = {"ids": 4 * summary.tokens, "trained": summary.tokens, "ends": 8 * sequences}
        sizes |= {"later": 8 * summary.later_examples} if summary.later_examples else {}
        sizes |= {"labels": 4 * summary.examples} if summary.labels else {}
        sizes |= {"keys": 16 * summary.examples} if summary.has_keys else {}
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValidationError):
        return False


class TokenCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = Summary.model_validate_json((folder / "summary.json").read_text(encoding="utf-8"))
        self._ids = np.memmap(folder / "ids", dtype=np.int32, mode="r")
        self._trained = np.memmap(folder / "trained", dtype=np.bool_, mode="r")
        self._labels = np.fromfile(folder / "labels", dtype=np.int32) if self.summary.labels else np.empty(0, np.int32)
        self._bounds = np.concatenate([[0], np.fromfile(folder / "ends", dtype=np.int64)])

    def __len__(self) -> int:
        return self.summary.examples

    def __getitem__(self, index: int) -> Example:
        width = self.summary.sequences_per_example
        spans = (slice(self._bounds[at], self._bounds[at + 1]) for at in range(index * width, (index + 1) * width))
        example = tuple(Tokens(np.array(self._ids[span]), np.array(self._trained[span])) for span in spans)
        return Labelled.of(example, self.summary.labels[self._labels[index]]) if self.summary.labels else example

    def starts_a_row(self) -> NDArray[np.bool_]:
        starts = np.ones(len(self), dtype=np.bool_)
        if self.summary.later_examples:
            starts[np.fromfile(self.folder / "later", dtype=np.int64)] = False
        return starts

    def keys(self) -> Keys:
        return np.fromfile(self.folder / "keys", dtype=np.uint64).reshape(-1, 2)

    def labels(self) -> NDArray[np.int32]:
        """Each example's, as its place in `summary.labels`."""
        return self._labels

    def sizes(self, padded: bool = False) -> NDArray[np.int64]:
        lengths = np.diff(self._bounds).reshape(len(self), -1)
        sizes: NDArray[np.int64] = lengths.max(axis=1) * lengths.shape[1] if padded else lengths.sum(axis=1)
        return sizes
