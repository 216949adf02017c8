"""Opening text as editors and spreadsheets save it."""

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO

from launcher.errors import Refusal

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UTF8_SEQUENCE = re.compile("[^\x00-\x7f\udc80-\udcff]")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# Western text has accented letters among plain ones; Cyrillic or CJK code pages have whole words of high bytes.
_NOT_WINDOWS_1252 = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d\x00]|[\udc80-\udcff]{5}")
_BLOCK = 2**20


def _open_bytes(path: Path) -> IO[bytes]:
    return io.BufferedReader(gzip.GzipFile(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _detect_encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) / 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"

    first_stray, lines, has_utf8, foreign = 0, 1, False, False
    with io.TextIOWrapper(_open_bytes(path), encoding="utf-8", errors="surrogateescape") as text:
        while block := text.read(_BLOCK):
            if not block.isascii():
                has_utf8 = has_utf8 or bool(_UTF8_SEQUENCE.search(block))
                if stray := _STRAY_BYTE.search(block):
                    first_stray = first_stray or lines + block.count("\n", 0, stray.start())
                    foreign = foreign or bool(_NOT_WINDOWS_1252.search(block))
            lines += block.count("\n")
    if not first_stray:
        return "utf-8"
    if has_utf8 or foreign:
        raise Refusal(
            f"{path}, line {first_stray}: the file is not all UTF-8, UTF-16 or Windows-1252 text.",
            "Guessing its encoding could garble words. Save it as UTF-8.",
        )
    return "cp1252"


def open_text(path: Path) -> IO[str]:
    """Open a possibly gzipped file in whichever common encoding it has, with every line end read as \\n."""
    return io.TextIOWrapper(_open_bytes(path), encoding=_detect_encoding(path))
