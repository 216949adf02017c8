"""Reading mapped weights in order, before they are used.

A page fault on a mapped file is a small read that waits for the server, which on Lustre and NFS is very slow. A plain
read is large and sequential, and leaves the same pages in the cache.
"""

import ctypes
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

_READ_BYTES = 2**24
_LIBRARY = re.compile(r"\.so(\.[\d.]+)?$|^/dev/(?!shm/)")
_MADV_PAGEOUT = 21
_madvise = ctypes.CDLL(None).madvise


class Extent(NamedTuple):
    """A range of bytes in a file."""

    path: str
    offset: int
    size: int


def _mapped_weights() -> list[tuple[range, str, int]]:
    """The addresses, path and file offset of each file that this process has mapped, apart from libraries."""
    found = []
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, _, offset, _, _, *path = line.split(maxsplit=5)
        if path and path[0].startswith("/") and not _LIBRARY.search(path[0]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            found.append((range(start, end), path[0], int(offset, 16)))
    return found


def _mapped_files() -> list[tuple[range, str, int]]:
    """Those that can still be opened."""
    return [each for each in _mapped_weights() if Path(each[1]).is_file()]


def _extents(tensors: Iterable[Tensor], mapped: list[tuple[range, str, int]]) -> list[Extent]:
    """Where these tensors lie on disk. Those that were made in RAM lie nowhere."""
    places = {(tensor.data_ptr(), tensor.nbytes) for tensor in tensors}
    return sorted(
        Extent(path, offset + address - addresses.start, size)
        for address, size in places
        for addresses, path, offset in mapped
        if address in addresses
    )


def _read(extents: list[Extent]) -> None:
    scratch = memoryview(bytearray(min(_READ_BYTES, max((extent.size for extent in extents), default=0))))
    for path, offset, size in extents:
        with Path(path).open("rb", buffering=0) as file:
            file.seek(offset)
            while size and (count := file.readinto(scratch[:size])):
                size -= count


def read_now(tensors: Iterable[Tensor]) -> None:
    _read(_extents(tensors, _mapped_files()))


def is_mapped(tensor: Tensor) -> bool:
    return any(tensor.data_ptr() in addresses for addresses, *_ in _mapped_weights())


def release_pages() -> None:
    """Take the mapped weights out of this process's resident memory, which Slurm may hold to a limit.

    No value is lost: a page is read again if it is needed.
    """
    for addresses, *_ in _mapped_weights():
        _madvise(ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses)), _MADV_PAGEOUT)


def reading_ahead(units: list[list[Tensor]]) -> Iterator[None]:
    """Yields once for each unit, when it has been read. Meanwhile only the next is read, since RAM may be short."""
    mapped = _mapped_files()
    extents = [_extents(unit, mapped) for unit in units]
    del units  # or they would keep what the caller replaces
    with ThreadPoolExecutor(1) as reader:
        pending = reader.submit(_read, extents[0])
        for following in (*extents[1:], []):
            pending.result()
            pending = reader.submit(_read, following)
            yield
