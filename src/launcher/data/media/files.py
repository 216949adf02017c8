"""Finding the bytes of what a row names, and finding them again when a step needs them.

Files, and the cells of tables, are read where they lie. What cannot be reached again at random is copied into the token
cache as it is, undecoded: a data URL in a text file, a download, and a cell in a very large row group.
"""

import base64
import binascii
import hashlib
import os
import threading
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

from launcher.data.media.items import NOUNS, Attachment, Media, Place, Unreadable
from launcher.data.readers.tables import table_row
from launcher.data.rows import Row
from launcher.errors import first_line
from launcher.spec.schema import Source

COPIES = "copies"
LARGEST_FILE = 2**28
_TIMEOUT = 60
_LONGEST_PATH = 4096


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def stamp_of(file: str) -> tuple[int, int] | None:
    try:
        status = Path(file).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _within_limit(content: bytes) -> bytes:
    if len(content) > LARGEST_FILE:
        raise Unreadable(f"is over the {LARGEST_FILE >> 20} MiB that a file may have", "Save it smaller.")
    return content


def read_file(path: str) -> bytes:
    try:
        if not Path(path).is_file():
            raise Unreadable("is missing", "A relative path starts at the data file's folder, or at data.media_dir.")
        with Path(path).open("rb") as file:
            return _within_limit(file.read(min(os.fstat(file.fileno()).st_size, LARGEST_FILE) + 1))
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise Unreadable("is not valid base64", "Mend or remove that row.") from None


def _download(address: str) -> bytes:
    try:
        with urlopen(Request(address, headers={"User-Agent": "launch"}), timeout=_TIMEOUT) as reply:
            return _within_limit(reply.read(LARGEST_FILE + 1))
    except (OSError, ValueError, HTTPException) as error:
        raise Unreadable(f"cannot be fetched: {first_line(error)}", "Try again, or remove that row.") from None


def _is_address(value: str) -> bool:
    return value[:8].lower().startswith(("http://", "https://"))


def _is_base64(value: str) -> bool:
    return value.startswith("data:") or len(value) > _LONGEST_PATH


class Finder:
    """Reads the attachments of one source, from any thread. `copies` is the file that gets what must be copied."""

    def __init__(self, source: Source, copies: Path) -> None:
        self.source, self.copies, self.lock = source, copies, threading.Lock()
        self.copied_bytes = 0

    def _path(self, value: str, row: Row) -> str:
        if value.startswith("file://"):
            value = unquote(urlsplit(value).path)
        elif "\\" in value and "/" not in value:
            value = PureWindowsPath(value).as_posix()
        beside = row.file if os.path.isdir(row.file) else Path(row.file).parent
        is_from_hub = not Path(row.file).exists()
        if is_from_hub and not self.source.media_dir and not Path(value).is_absolute():
            raise Unreadable("is a relative path in a hub data set", "Download the files, and set data.media_dir.")
        return os.path.abspath(Path(self.source.media_dir or beside, value))

    def describe(self, attachment: Attachment, row: Row) -> str:
        """For a message. An address may hold a signature behind its path, which is left out."""
        noun, value = NOUNS[attachment.kind], attachment.value
        if not isinstance(value, str) or _is_base64(value):
            return f"the embedded {noun}"
        if _is_address(value):
            return f"the {noun} {value.partition('?')[0][:200]}"
        try:
            return f"the {noun} {self._path(value, row)}"
        except Unreadable:
            return f"the {noun} {value}"

    def read(self, attachment: Attachment, row: Row) -> tuple[bytes, Place]:
        value = attachment.value
        if isinstance(value, bytes):
            if row.in_table:
                file, number = row.in_table
                return _within_limit(value), Place(file, row=number, stamp=stamp_of(file))
            return self._copied(_within_limit(value))
        if _is_address(value):
            if not self.source.fetch_urls:
                raise Unreadable("is a web address", "To download it, set data.fetch_urls=true.")
            return self._copied(_download(value))
        if _is_base64(value):
            return self._copied(_from_base64(value.rpartition(",")[2]))
        path = self._path(value, row)
        stamp = stamp_of(path) if "\0" not in path else None  # before it is read, so that no change is missed
        return read_file(path), Place(path, stamp=stamp)

    def _copied(self, content: bytes) -> tuple[bytes, Place]:
        with self.lock, self.copies.open("ab") as file:
            offset = self.copied_bytes
            self.copied_bytes += file.write(content)
        return content, Place(self.copies.name, part=(offset, len(content)))


def _cells(value: Any) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _cells(inner)


def content_of(media: Media) -> bytes:
    """Raises unless the bytes are those that were prepared."""
    place = media.place
    assert place
    try:
        if place.part:
            with Path(place.file).open("rb") as file:
                found = [os.pread(file.fileno(), place.part[1], place.part[0])]
        elif place.row is not None:
            found = list(_cells(table_row(place.file, place.row)))
        else:
            found = [read_file(place.file)]
    except (OSError, ValueError, IndexError) as error:
        raise Unreadable(f"cannot be read: {first_line(error)}") from None
    for content in found:
        if digest_of(content) == media.digest:
            return content
    raise Unreadable("has changed since the run was planned")
