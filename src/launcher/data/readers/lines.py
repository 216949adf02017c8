"""From places in a file to the numbers of its lines."""

from collections.abc import Iterable
from pathlib import Path

from launcher.decoding import open_bytes

_AT_ONCE = 2**22


def line_numbers(path: Path, offsets: Iterable[int]) -> dict[int, int]:
    """The line of each of these bytes. The file is read once."""
    numbers, line, at = {}, 1, 0
    with open_bytes(path) as file:
        for offset in sorted(set(offsets)):
            while at < offset and (part := file.read(min(_AT_ONCE, offset - at))):
                line, at = line + part.count(b"\n"), at + len(part)
            numbers[offset] = line
    return numbers
