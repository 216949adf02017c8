"""The token cache: flat arrays on disk, memory-mapped by every rank.

`ids` and `trained` have a value for each token, and `ends` one for each sequence. For each example, `keys` has two
hashes, and `field_offsets` says where its line of `fields` starts. `later` lists those that are not their row's first.
`origins` has each example's file, as a place in the summary's list, and its row there.
Where a run has images or audio, each line of `fields` also says where their files and their tokens are.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from launcher import migration
from launcher.data.examples import EncodedRow, Example, Fields, Tokens
from launcher.data.held_out import Keys, key_of
from launcher.data.media.files import COPIES, stamp_of
from launcher.data.media.items import Media
from launcher.data.media.survey import Survey
from launcher.data.rows import Origin, common_start

CACHE_FORMAT = 2
READING = 4
"""Goes up by one whenever the same rows and settings come to give other tokens."""

_MEDIA = "media of each sequence"

_FILES = ("ids", "trained", "ends", "later", "keys", "fields", "field_offsets", "origins")
_MOST_SHARED_LINES = 10_000
_LINE = re.compile(rb".*")

InputBytes = Callable[[Media], int]


class Summary(BaseModel):
    """`summary.json`: what a cache holds, and what became of the rows that it was made from."""

    format: int = CACHE_FORMAT
    reading: int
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
    """The tokenizer's added tokens that occur in the text."""
    vocabulary: int = 0
    digest: str = ""
    """Of the tokens themselves: files that differ only in how they were saved share it."""
    notices: tuple[str, ...] = ()
    """What did not reach the tokens as it stands in the files."""
    later_examples: int = 0
    """Those that are not the first of their dialogue."""
    field_bytes: int = 0
    """0 where the row format has no fields."""
    named_classes: tuple[str, ...] = ()
    """As the data set itself lists them."""
    files: list[tuple[str, str]] = []
    """Each one's name, less the source's own, and what its rows are counted in."""
    media: Survey = Survey()
    copied_bytes: int = 0
    """Of the images and recordings that could not stay where they were."""


def _as_bytes(fields: Fields) -> list[bytes]:
    return [(value if isinstance(value, str) else json.dumps(value)).encode() for value in fields.values()]


def _media_as_bytes(sequence: Tokens) -> bytes:
    return "".join(f"{media.digest}{media.size}" for media in sequence.media).encode()


def keys_of(row: EncodedRow) -> bytes:
    ids = [each.ids.tobytes() + _media_as_bytes(each) for example in row.examples for each in example.sequences]
    whole = key_of(b"".join([*ids, *_as_bytes(row.examples[0].fields)]))
    return np.array([whole if row.prompt_key is None else row.prompt_key, whole], dtype=np.uint64).tobytes()


class _Writer:
    def __init__(
        self, files: dict[str, IO[bytes]], source: str, largest_added_token: int, input_bytes: InputBytes | None
    ) -> None:
        self.input_bytes, self.start = input_bytes, common_start(source)
        self.file_numbers: dict[tuple[str, str], int] = {}
        self.files, self.summary, self.digest = files, Summary(reading=READING), hashlib.sha256()
        self.seen = np.zeros(largest_added_token + 2, dtype=np.bool_)
        """Which tokens occur. The last entry stands for all that are higher."""
        self.offsets: dict[bytes, int] = {}

    def add_row(self, row: EncodedRow) -> None:
        keys, summary = keys_of(row), self.summary
        file = self.file_numbers.setdefault(
            (row.row.file.removeprefix(self.start), row.row.unit), len(self.file_numbers)
        )
        for place, example in enumerate(row.examples):
            self.files["keys"].write(keys)
            self.files["origins"].write(np.array([file, row.row.line], np.int64).tobytes())
            if place:
                self.files["later"].write(np.int64(summary.examples).tobytes())
                summary.later_examples += 1
            if example.fields or self.input_bytes:
                self._add_fields(example)
            for sequence in example.sequences:
                self._add_sequence(sequence)
            summary.examples += 1
            summary.sequences_per_example = len(example.sequences)

    def _add_fields(self, example: Example) -> None:
        """Examples with the same fields share a line, so that classes can be counted without reading each example."""
        fields, media = example.fields, [each.media for each in example.sequences]
        line = json.dumps({**fields, _MEDIA: media} if any(media) else fields).encode() + b"\n"
        offset = self.offsets.get(line)
        if offset is None:
            offset = self.summary.field_bytes
            self.summary.field_bytes += self.files["fields"].write(line)
            if len(self.offsets) < _MOST_SHARED_LINES:
                self.offsets[line] = offset
        self.files["field_offsets"].write(np.int64(offset).tobytes())
        for value in _as_bytes(fields):
            self.digest.update(value + b"\0")

    def _add_sequence(self, sequence: Tokens) -> None:
        summary = self.summary
        summary.tokens += len(sequence.ids)
        summary.targets += int(np.count_nonzero(sequence.loss_mask))
        summary.longest = max(summary.longest, len(sequence.ids))
        self.seen[np.minimum(sequence.without_media().ids, len(self.seen) - 1)] = True
        for name, array in (("ids", sequence.ids), ("trained", sequence.loss_mask), ("ends", np.int64(summary.tokens))):
            content = array.tobytes()
            self.files[name].write(content)
            self.digest.update(content)
        if sequence.media and self.input_bytes:
            self.digest.update(_media_as_bytes(sequence))
            summary.media += Survey.of(len(sequence.ids), sequence.media, self.input_bytes)


def write_tokens(
    folder: Path,
    source: str,
    rows: Iterable[EncodedRow],
    added_tokens: dict[int, str],
    input_bytes: InputBytes | None = None,
) -> Summary:
    """`input_bytes` is given where any row may have media."""
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        writer = _Writer(files, source, max(added_tokens, default=0), input_bytes)
        for row in rows:
            writer.add_row(row)
    summary = writer.summary
    summary.digest, summary.files = writer.digest.hexdigest(), list(writer.file_numbers)
    summary.special_tokens = {index: token for index, token in added_tokens.items() if writer.seen[index]}
    return summary


def _mapped(file: Path) -> NDArray[np.uint8]:
    has_content = file.exists() and file.stat().st_size > 0  # an empty file cannot be mapped
    return np.memmap(file, dtype=np.uint8, mode="r") if has_content else np.empty(0, np.uint8)


def _open(folder: Path) -> tuple[Summary, dict[str, NDArray[np.uint8]]]:
    """Raises unless each file has the size that the summary gives it."""
    stored = json.loads((folder / "summary.json").read_bytes())
    files = {name: _mapped(folder / name) for name in _FILES}
    migration.token_cache(folder, stored, files)
    summary = Summary.model_validate(stored)
    sizes = {
        "ids": 4 * summary.tokens,
        "trained": summary.tokens,
        "ends": 8 * summary.examples * summary.sequences_per_example,
        "later": 8 * summary.later_examples,
        "keys": 16 * summary.examples,
        "origins": 16 * summary.examples if summary.files else 0,
        "fields": summary.field_bytes,
        "field_offsets": 8 * summary.examples if summary.field_bytes else 0,
    }
    if {name: len(content) for name, content in files.items()} != sizes or (
        summary.copied_bytes and (folder / COPIES).stat().st_size != summary.copied_bytes
    ):
        raise ValueError(f"the token cache {folder} has lost files")
    return summary, files


def is_whole(folder: Path) -> bool:
    """Scratch file systems purge old files one by one, and leave their folders."""
    try:
        _open(folder)
    except (OSError, ValueError):
        return False
    return True


class TokenCache:
    """The examples of one source, by their number. Only what is asked for is read from the disk."""

    def __init__(self, folder: Path, source: str = "") -> None:
        """`source` is where its rows are now."""
        self.folder, self.source, self._start = folder, source, common_start(source)
        self.summary, self._files = _open(folder)
        self._ids, self._loss_mask = self._files["ids"].view(np.int32), self._files["trained"].view(np.bool_)
        self._field_offsets = self._files["field_offsets"].view(np.int64)
        self._bounds = np.concatenate([[0], self._files["ends"].view(np.int64)])

    def __len__(self) -> int:
        return self.summary.examples

    def __getitem__(self, index: int) -> Example:
        width = self.summary.sequences_per_example
        spans = (slice(self._bounds[at], self._bounds[at + 1]) for at in range(index * width, (index + 1) * width))
        sequences = tuple(Tokens(np.array(self._ids[span]), np.array(self._loss_mask[span])) for span in spans)
        fields = dict(self._fields_at(self._field_offsets[index])) if self.summary.field_bytes else {}
        if stored := fields.pop(_MEDIA, None):
            pairs = zip(sequences, stored, strict=True)
            sequences = tuple(each._replace(media=tuple(map(self._media, own))) for each, own in pairs)
        return Example(sequences, fields, self._origin(index) if self.summary.files else None)

    def _origin(self, index: int) -> Origin:
        file, row = self._files["origins"].view(np.int64)[2 * index : 2 * index + 2].tolist()
        name, unit = self.summary.files[file]
        return Origin(self.source, self._start + name, row, unit)

    def _media(self, stored: list[Any]) -> Media:
        media = Media.from_json(stored)
        assert media.place
        return media._replace(place=media.place._replace(file=str(self.folder / media.place.file)))

    def changed_files(self) -> str:
        """A digest of how the files of its images and recordings differ from when it was made. Empty if none does."""
        changes, is_changed = hashlib.sha256(), False
        with (self.folder / "fields").open("rb") as lines:
            stored = (each for line in lines for own in json.loads(line).get(_MEDIA, ()) for each in own)
            for place in (Media.from_json(each).place for each in stored):
                if place and not place.part and (stamp := stamp_of(place.file)) != place.stamp:
                    changes.update(repr((place.file, stamp)).encode())
                    is_changed = True
        return changes.hexdigest() if is_changed else ""

    def _fields_at(self, offset: int) -> Fields:
        line = _LINE.match(self._files["fields"].data, offset)
        assert line
        fields: Fields = json.loads(line[0])
        return fields

    def field_counts(self, name: str, indices: NDArray[np.int64]) -> Counter[Any]:
        """How many of these examples have each value of a field."""
        counts = Counter[Any]()
        for offset, count in zip(*np.unique(self._field_offsets[indices], return_counts=True), strict=True):
            counts[self._fields_at(offset)[name]] += int(count)
        return counts

    def starts_a_row(self) -> NDArray[np.bool_]:
        starts = np.ones(len(self), dtype=np.bool_)
        starts[self._files["later"].view(np.int64)] = False
        return starts

    def keys(self) -> Keys:
        return self._files["keys"].view(np.uint64).reshape(-1, 2)

    def sizes(self, padded: bool = False) -> NDArray[np.int64]:
        lengths = np.diff(self._bounds).reshape(len(self), -1)
        sizes: NDArray[np.int64] = lengths.max(axis=1) * lengths.shape[1] if padded else lengths.sum(axis=1)
        return sizes
