"""Opening text as editors and spreadsheets save it."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import chardet

from launcher.errors import Refusal

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".zst": zstd.open, ".xz": lzma.open, ".bz2": bz2.open}
DAMAGED = (EOFError, zlib.error, zstd.ZstdError, lzma.LZMAError)
"""What those raise for a broken file, besides OSError."""
# What editors and spreadsheets write. Among all code pages, a few accents are often taken for a rare one.
_USUAL = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{page}" for page in (874, *range(1250, 1258), 932, 949)),
    *("gb18030", "big5hkscs", "euc_jis_2004", "koi8-r", "iso8859-2"),
)
_PIECE, _FIRST_PIECES, _PIECES = 256, 8, 4096


def open_bytes(path: Path) -> IO[bytes]:
    unpacked = COMPRESSED.get(path.suffix.lower())
    return io.BufferedReader(unpacked(path)) if unpacked else path.open("rb")


def _sample(file: IO[bytes]) -> bytes:
    """The start, and then what is not ASCII: a large file's first accent may come late."""
    pieces = iter(lambda: file.readline(_PIECE), b"")
    start = list(islice(pieces, _FIRST_PIECES))
    return b"".join([*start, *islice((each for each in pieces if not each.isascii() or b"\0" in each), _PIECES)])


def guess_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        return encoding_of(file)


def encoding_of(file: IO[bytes]) -> str:
    sample = _sample(file)
    guess = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_USUAL, compat_names=False)
    encoding = guess["encoding"] if guess["encoding"] and guess["encoding"] != "ascii" else "utf-8"
    # A code page would read damaged UTF-8 without an error, and garble it all. As UTF-8 it is refused.
    high = len(sample) - len(sample.decode("ascii", "ignore"))
    stray = len(sample) - len(sample.decode("utf-8", "ignore").encode())
    return "utf-8" if stray < high / 2 and not encoding.startswith("utf") else encoding


@contextmanager
def open_text(path: Path, encoding: str | None = None, fix: str = "Save it as UTF-8.") -> Iterator[IO[str]]:
    """A possibly compressed file, with every line end read as \\n."""
    encoding = encoding or guess_encoding(path)
    try:
        with io.TextIOWrapper(open_bytes(path), encoding=encoding) as file:
            yield file
    except UnicodeDecodeError:
        with io.TextIOWrapper(open_bytes(path), encoding=encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise Refusal(f"{path}, line {line}: the file is not all {encoding.upper()} text.", fix) from None
