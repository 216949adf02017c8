"""How many rows a recipe reads, found without tokenising them."""

from functools import partial
from itertools import islice
from pathlib import Path

from launcher import shipped
from launcher.data.formats import row_format_of
from launcher.data.readers.sources import open_source
from launcher.errors import Refusal
from launcher.spec.schema import Source, Spec
from launcher.units import MIB

_MOST_ROWS, _SMALL_FILE = 1_000_000, 16 * MIB


def count_rows(spec: Spec, source: Source) -> int | None:
    """None if there are too many to count quickly."""
    rows = open_source(source).rows(partial(row_format_of(spec).understands, source=source))
    count = sum(1 for _ in islice(rows, min(spec.data.limit or _MOST_ROWS, _MOST_ROWS)))
    return spec.data.limit if count == _MOST_ROWS else count


def rows_at_hand(spec: Spec) -> int | None:
    """For a plan, which needs no data: only small local files are counted, and other sources go by `data.limit`."""

    def rows(source: Source) -> int | None:
        path = Path(shipped.data_path(source.path or ""))
        try:
            return count_rows(spec, source) if path.is_file() and path.stat().st_size < _SMALL_FILE else spec.data.limit
        except (Refusal, OSError):  # training will say what is wrong with it, and the plan that its length is unknown
            return None

    counts = [rows(source) for source in spec.data.entries]
    return None if None in counts else sum(filter(None, counts))
