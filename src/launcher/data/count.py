"""How many rows a recipe reads, and whether they have media, found without tokenising them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from launcher import shipped
from launcher.data.formats import row_format_of
from launcher.data.media.items import in_order
from launcher.data.parsing.fields import only, without
from launcher.data.parsing.media import NeedsTower, RowMedia
from launcher.data.readers.sources import open_source
from launcher.data.rows import Dropped, Row
from launcher.data.stream.listing import Listing, is_streamed
from launcher.data.tally import Remarks
from launcher.errors import Refusal
from launcher.spec.schema import Medium, Source, Spec
from launcher.units import MIB

_MOST_ROWS, _SMALL_FILE = 1_000_000, 16 * MIB
_ROWS_LOOKED_AT = 1000


def count_rows(spec: Spec, source: Source) -> int | None:
    """None if there are too many to count quickly."""
    rows = open_source(source).rows(partial(row_format_of(spec).understands, source=source))
    count = sum(1 for _ in islice(rows, min(spec.data.limit or _MOST_ROWS, _MOST_ROWS)))
    return spec.data.limit if count == _MOST_ROWS else count


def _first_rows(spec: Spec, source: Source) -> Iterator[Row]:
    if not is_streamed(spec):
        return open_source(source).rows(partial(row_format_of(spec).understands, source=source))
    listing = Listing(source, spec)  # opening the source would read all of it, for its fingerprint
    return (row for piece in range(len(listing)) for row, _ in listing.rows(piece, None))


def _first_medium(spec: Spec, source: Source, model_takes: Sequence[Medium]) -> Medium | None:
    row_format = row_format_of(spec)
    try:
        rows = islice(_first_rows(spec, source), _ROWS_LOOKED_AT)
        for row in (only(each, source.only_fields) if source.only_fields else each for each in rows):
            text = without(row, row_format.own_columns(row, source))
            reader = row_format.reader(text, source, "")
            reader.media = RowMedia(source, model_takes=lambda: model_takes)
            with suppress(Dropped):
                reader.read(text, Remarks())
    except NeedsTower as found:
        return found.kind
    except (Refusal, OSError):  # training will say what is wrong with it
        return None
    return None


def media_at_hand(spec: Spec, model_takes: Sequence[Medium]) -> tuple[Medium, ...] | None:
    """What the first rows of the sources have of those. None unless all are on this machine."""
    sources = spec.data.entries
    if not all(Path(shipped.data_path(each.path or "")).is_absolute() for each in sources):
        return None
    return in_order({kind for source in sources if (kind := _first_medium(spec, source, model_takes))})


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
