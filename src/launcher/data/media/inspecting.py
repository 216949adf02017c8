"""Checking a source's files while its rows are read, in a few threads. Each file is in memory only for that moment."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from launcher.data.media.files import Finder, digest_of
from launcher.data.media.items import Attachment, Media, Unreadable
from launcher.data.media.placing import Found
from launcher.data.media.processing import Processing, Span
from launcher.data.rows import Row
from launcher.errors import Refusal
from launcher.hardware.host import usable_cores
from launcher.spec.schema import Source

_MOST_THREADS = 16


class Inspector:
    """`start` gives each row's media with their tokens, or raises a `Refusal` that names the row. Close it after."""

    def __init__(self, processing: Processing, source: Source, copies: Path) -> None:
        self.processing, self.finder = processing, Finder(source, copies)
        self.pool = ThreadPoolExecutor(min(_MOST_THREADS, usable_cores()))

    def _inspect(self, attachment: Attachment, row: Row) -> tuple[Media, Span]:
        processing, kind = self.processing, attachment.kind
        try:
            content, place = self.finder.read(attachment, row)
            size = processing.measure(kind, content)
            span, limit = processing.span(kind, size), processing.spec.data.max_image_tokens
            if kind == "image" and limit and len(span.ids) > limit:
                raise Unreadable(
                    f"has {len(span.ids):,} tokens at the least", "Raise data.max_image_tokens, or crop it."
                )
        except Unreadable as error:
            problem, *fixes = error.args
            raise Refusal(f"{row.where}: {self.finder.describe(attachment, row)} {problem}.", *fixes) from None
        return Media(kind, size, digest_of(content), place), span

    def _of_sides(self, sides: Sequence[Sequence[Attachment]], row: Row) -> list[Found]:
        found = {each: self._inspect(each, row) for each in dict.fromkeys(each for side in sides for each in side)}
        return [[found[each] for each in side] for side in sides]

    def start(self, sides: Sequence[Sequence[Attachment]], row: Row) -> Future[list[Found]]:
        return self.pool.submit(self._of_sides, sides, row)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
