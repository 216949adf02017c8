"""Which files a streamed source has, and whether a recipe's data is streamed at all."""

import hashlib
import os
import re
from bisect import bisect_right
from contextlib import closing
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from launcher import shipped
from launcher.data.formats import row_format_of
from launcher.data.readers.hub_datasets import dataset_files, is_dataset
from launcher.data.readers.sources import local_files, reading
from launcher.data.rows import BROKEN, Row, common_start
from launcher.data.stream.shards import Place, Rows, Shard
from launcher.errors import Refusal
from launcher.spec.schema import Source, Spec
from launcher.units import GIB, MIB

TURNS = 32
"""A block is made of this many turns, each of which reads on in one piece."""
_LARGE, _LARGE_ON_HUB = 256 * MIB, 8 * GIB  # a hub's data is better at hand, since compute nodes are often offline
_COMPARED = 2**12  # bytes at each end of a file


class Listing:
    """A source's pieces, numbered through all its files."""

    def __init__(self, source: Source, spec: Spec) -> None:
        self.source, self.name = source, shipped.data_path(source.path or "")
        self.piece_bytes, self.row_format = spec.data.shuffle_buffer_kib * 1024 // TURNS, row_format_of(spec)
        self.notices: list[str] = []
        self.commit: str | None = None
        if of_dataset := is_dataset(self.name):
            sizes, self.commit = dataset_files(self.name, source)
        else:
            files, self.notices, _ = local_files(self.name, source)
            sizes = {str(file): file.stat().st_size for file in files}
        self.shards = [Shard(file, size, source.encoding, self.piece_bytes, of_dataset) for file, size in sizes.items()]
        self.size = sum(sizes.values())

    @cached_property
    def _starts(self) -> list[int]:
        counts = []
        for shard in self.shards:
            with reading(Path(shard.location)):
                counts.append(shard.pieces)
        return [0, *accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def shard_of(self, piece: int) -> Shard:
        return self.shards[bisect_right(self._starts, piece) - 1]

    def rows(self, piece: int, place: Place | None) -> Rows:
        within = piece - self._starts[bisect_right(self._starts, piece) - 1]
        return self.shard_of(piece).rows(within, place, lambda names: self.row_format.understands(names, self.source))

    def first_row(self) -> Row:
        """It decides the format, wherever the order begins."""
        for piece in range(len(self)):
            with closing(self.rows(piece, None)) as rows:
                for number, (row, _) in enumerate(rows):
                    if row.fields and BROKEN not in row.fields:
                        return row
                    if number > 100:
                        raise Refusal(
                            f"{row.where}: {row.fields.get(BROKEN, 'the row is empty.')}", "So are all before it."
                        )
        raise Refusal(f"{self.source.path} holds no rows that can be read.")

    def fingerprint(self) -> str:
        """Of each file's name, size and two ends. Reading all of them would take as long as the run."""
        digest = hashlib.sha256(repr((self.commit, self.piece_bytes)).encode())
        for shard in self.shards:
            digest.update(os.fsencode(f"{shard.location.removeprefix(common_start(self.name))} {shard.size}"))
            if not shard.is_remote:
                with reading(Path(shard.location)), Path(shard.location).open("rb") as file:
                    digest.update(file.read(_COMPARED))
                    file.seek(max(0, shard.size - _COMPARED))
                    digest.update(file.read())
        return digest.hexdigest()


def obstacle(spec: Spec) -> str | None:
    """Why this recipe's data cannot be streamed."""
    objective, data = spec.chosen_objective, spec.data
    reasons = {
        "its length is not known, so it needs train.steps in place of train.epochs": not spec.train.steps,
        "the classes are found from all the rows": bool(row_format_of(spec).classes),
        f"objective={spec.objective} chooses each step's rows itself": not objective.can_stream,
        "rows with images or audio are all checked before the run": bool(spec.model.media),
        "data.deduplicate compares all the rows": data.deduplicate,
        "data.limit reads only the first rows": bool(data.limit),
        "data.split has a slice, whose rows would have to be counted": any(
            not re.fullmatch(r"[\w.]*", each.split or "") for each in data.entries
        ),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _is_large(spec: Spec) -> bool:
    try:
        listings = [Listing(source, spec) for source in spec.data.entries]
    except Refusal:  # reading it whole will do, as from the cache of an offline machine, or will say what is wrong
        return False
    on_hub = sum(each.size for each in listings if each.commit)
    return on_hub >= _LARGE_ON_HUB if on_hub else sum(each.size for each in listings) >= _LARGE


def is_streamed(spec: Spec) -> bool:
    if spec.data.stream is True and (reason := obstacle(spec)):
        raise Refusal(f"the data cannot be streamed: {reason}.", "Change that, or use data.stream=false.")
    return not obstacle(spec) and _is_large(spec) if spec.data.stream == "auto" else spec.data.stream
