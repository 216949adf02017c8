"""A source's examples in a seeded order, a block at a time.

An epoch goes through the pieces in a shuffled order. Several are open at once, each in a lane, and take turns to give
some rows. The examples of a block's turns are then shuffled. A turn's rows depend only on its piece, so every epoch
has the same examples. The `Cursor` before a block is all that it takes to make that block again.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from launcher.data.examples import EncodedRow
from launcher.data.rows import OpenedSource, Row
from launcher.data.source_encoder import SourceEncoder
from launcher.data.stream.listing import TURNS, Listing
from launcher.data.stream.shards import Place, Rows
from launcher.decoding import DAMAGED
from launcher.errors import Refusal, first_line
from launcher.spec.schema import Spec

T = TypeVar("T")
_LANES = 8
_LONGEST_PAUSE = 30.0


class Cursor(BaseModel):
    """How far a source has been read."""

    epoch: int = 0
    blocks: int = 0
    pieces: int = 0
    """Those of this epoch that have been opened."""
    lanes: list[tuple[int, Place | None]] = []
    """The open pieces, the next turn's first."""
    rows: int = 0
    bad_rows: int = 0
    dropped_rows: int = 0


class Block(NamedTuple):
    """In the order of its turns."""

    rows: list[EncodedRow]
    faults: list[str]
    """Of each row that was skipped as bad."""


def shuffled(index: int, count: int, *seeds: int) -> int:
    """One entry of a permutation, which takes no memory however long it is: a Feistel network."""
    bits = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 2**bits)
        for number in range(6):
            noise = hashlib.blake2b(repr((seeds, number, right)).encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(noise) % 2**bits
        if (index := left * 2**bits + right) < count:  # the network permutes a larger range, so it is applied again
            return index


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return 1 + sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 4


class Blocks:
    """Call `read` for the block behind `cursor`, which then moves on."""

    def __init__(self, listing: Listing, number: int, spec: Spec, tokenizer: Any, tries: float) -> None:
        """`number` is the source's place in the recipe. A read that fails is tried so many times."""
        self.listing, self.seeds, self.spec, self.tries = listing, (spec.train.seed, number), spec, tries
        self.cursor, self._open = Cursor(), dict[int, Rows]()
        self.signs_of_life, self.waits_for = 0, ""
        """For whoever watches from another thread: a count that rises, and what a read in progress is of."""
        self.opened = OpenedSource("", lambda _: iter(()), tuple(listing.notices))
        first = self._patiently(listing.first_row, listing.name)
        self.encoder = SourceEncoder(first, listing.source, self.opened, spec, tokenizer)

    def _patiently(self, read: Callable[[], T], name: str) -> T:
        failures, self.waits_for = 0, name
        while True:
            try:
                found, self.waits_for = read(), ""
                return found
            except Refusal:
                raise
            except Exception as error:  # a hub's client has errors of many kinds
                # A decompressor's own OSError has no number.
                is_of_content = isinstance(error, (ValueError, *DAMAGED)) or not getattr(error, "errno", None)
                if is_of_content and name.startswith("/"):
                    raise Refusal(f"cannot read {name}: {first_line(error)}.", "Is it damaged?") from None
                if (failures := failures + 1) >= self.tries:
                    raise Refusal(f"cannot read {name}: {first_line(error)}.") from None
                self.waits_for = f"{name} ({first_line(error)})"
                time.sleep(min(_LONGEST_PAUSE, 2**failures / 4))

    def _turn(self, piece: int, place: Place | None) -> tuple[list[Row], Place | None]:
        """Its rows, and the place behind them unless the piece has ended. After a failure it can be called again."""
        rows, size, opened = [], 0, self._open.pop(piece, None) or self.listing.rows(piece, place)
        for row, behind in opened:
            self.signs_of_life += 1
            rows.append(row)
            if (size := size + _characters(row.fields)) >= self.listing.piece_bytes:
                self._open[piece] = opened
                return rows, behind
        return rows, None

    @property
    def is_at_end(self) -> bool:
        """Of an epoch."""
        return not self.cursor.lanes and self.cursor.pieces == len(self.listing)

    def _turns(self) -> Iterator[list[Row]]:
        cursor, count, shuffles = self.cursor, len(self.listing), self.spec.train.shuffle
        if self.is_at_end:
            cursor.epoch, cursor.pieces = cursor.epoch + 1, 0
        size = 0
        while size < TURNS * self.listing.piece_bytes and not self.is_at_end:
            while len(cursor.lanes) < (_LANES if shuffles else 1) and cursor.pieces < count:
                piece = shuffled(cursor.pieces, count, *self.seeds, cursor.epoch) if shuffles else cursor.pieces
                cursor.lanes.append((piece, None))
                cursor.pieces += 1
            lane = cursor.lanes.pop(0)
            rows, behind = self._patiently(partial(self._turn, *lane), self.listing.shard_of(lane[0]).location)
            cursor.lanes += [(lane[0], behind)] if behind else []
            size += sum(_characters(row.fields) for row in rows)
            yield rows

    def read(self) -> Block:
        cursor, tally, block = self.cursor, self.encoder.tally, Block([], [])
        dropped_before = tally.dropped.total()
        for rows in self._turns():
            block.rows.extend(self.encoder.encode(rows, on_bad_row=block.faults.append))
            cursor.rows += len(rows)
        cursor.blocks += 1
        cursor.bad_rows += len(block.faults)
        cursor.dropped_rows += tally.dropped.total() - dropped_before
        if block.faults and cursor.bad_rows > (share := self.spec.data.max_bad_rows) * cursor.rows:
            raise Refusal(
                f"{cursor.bad_rows:,} of the {cursor.rows:,} rows read of {self.listing.source.path} are bad, "
                f"and data.max_bad_rows is {share:g}.",
                *block.faults[:3],
                "Mend them, or raise it.",
            )
        return block
