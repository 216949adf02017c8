"""Rows of Parquet and Arrow files: in order, and one at a time for the images that they hold."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from launcher.data.rows import Row

_BATCH_BYTES, _MOST_ROWS = 2**24, 256
_LARGEST_GROUP = 2**26
"""Bytes. One row costs reading its whole group, which for a larger one would take longer than a step."""


def _groups(table: Any) -> list[Any]:
    return [table.metadata.row_group(index) for index in range(table.num_row_groups)]


def open_parquet(file: Any) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)


def group_starts(table: Any) -> list[int]:
    """Each row group's first row, and lastly the number of rows."""
    return [0, *accumulate(group.num_rows for group in _groups(table))]


def parquet_records(table: Any, first_group: int = 0) -> Iterator[dict[str, Any]]:
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in _groups(table)), default=0)
    for group in range(first_group, table.num_row_groups):
        for batch in table.iter_batches(min(_MOST_ROWS, 1 + _BATCH_BYTES // (row_bytes + 1)), [group]):
            yield from batch.to_pylist()


def parquet_rows(path: Path) -> Iterator[Row]:
    table = open_parquet(path)
    largest = max((group.total_byte_size for group in _groups(table)), default=0)
    for index, record in enumerate(parquet_records(table)):
        in_table = (str(path), index) if largest <= _LARGEST_GROUP else None
        yield Row(record, str(path), index + 1, "row", typed=True, in_table=in_table)


@lru_cache(maxsize=256)
def _arrow_table(file: str) -> Any:
    """Mapped, so that only the rows which are asked for are read."""
    import pyarrow as pa

    return pa.ipc.open_stream(pa.memory_map(file)).read_all()


def arrow_places(files: Sequence[str]) -> Iterator[tuple[str, int]]:
    return ((file, index) for file in files for index in range(len(_arrow_table(file))))


def table_row(file: str, index: int) -> dict[str, Any]:
    if file.endswith(".arrow"):
        return dict(_arrow_table(file).slice(index, 1).to_pylist()[0])
    from pyarrow.parquet import ParquetFile

    with ParquetFile(file) as table:
        starts = group_starts(table)
        group = bisect_right(starts, index) - 1
        return dict(table.read_row_group(group).slice(index - starts[group], 1).to_pylist()[0])
