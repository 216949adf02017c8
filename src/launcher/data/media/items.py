"""An image or a recording, as a row names it and as an example keeps it. Neither holds pixels or samples."""

from collections.abc import Collection
from typing import Any, NamedTuple, get_args

from launcher.spec.schema import Medium

MARKER = "\ufdd0"
"""Stands in a message's content for each of its attachments. Unicode sets it aside for a program's own use."""
NOUNS = {"image": "image", "audio": "recording"}

Size = tuple[int, ...]
"""An image's width and height, or a recording's samples at the model's rate."""


def in_order(kinds: Collection[str]) -> tuple[Medium, ...]:
    return tuple(kind for kind in get_args(Medium) if kind in kinds)


class Attachment(NamedTuple):
    """What a row gives for one, still unread."""

    kind: Medium
    value: Any = None
    """A path, an address or bytes. While the row is parsed, None or a number stands for one of a list beside it."""


class Place(NamedTuple):
    """Where a file's bytes are."""

    file: str
    row: int | None = None
    """In a Parquet or Arrow table."""
    part: tuple[int, int] | None = None
    """The offset and length of a copy in the token cache."""
    stamp: tuple[int, int] | None = None
    """The size and the time of change that a file outside the cache had when it was read."""


class Media(NamedTuple):
    """One that has been read and checked. With no `place`, it is a made-up one of that size."""

    kind: Medium
    size: Size
    digest: str = ""
    place: Place | None = None
    start: int = 0
    end: int = 0
    """Its tokens in its sequence."""

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Media":
        kind, size, digest, (file, row, part, stamp), start, end = stored
        return cls(
            kind, tuple(size), digest, Place(file, row, part and tuple(part), stamp and tuple(stamp)), start, end
        )

    def __str__(self) -> str:
        shape = " × ".join(map(str, self.size)) + (" samples" if self.kind == "audio" else "")
        return f"{NOUNS[self.kind]} of {shape}"


class Unreadable(Exception):
    """What is wrong with a file, as the end of a sentence that names it, and then any fix."""
