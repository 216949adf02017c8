"""From one source's rows to examples: a row becomes its format's fields and its text, and the text becomes tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from launcher.data.cache import Summary
from launcher.data.encode import Encoder
from launcher.data.examples import EncodedRow, Fields
from launcher.data.formats import row_format_of
from launcher.data.notices import nothing_to_train, notices
from launcher.data.parsing.fields import only, without
from launcher.data.parsing.media import RowMedia
from launcher.data.parsing.reading import Content
from launcher.data.plain_encoder import PlainEncoder
from launcher.data.rows import BROKEN, OpenedSource, Row
from launcher.data.tally import Remarks
from launcher.errors import Refusal
from launcher.models.heads import head_of
from launcher.models.tokenizer import stop_tokens
from launcher.spec.schema import Model, Source, Spec


def _media_that_it_takes(model: Model) -> Sequence[str]:
    from launcher.models.config import find_config
    from launcher.models.towers import media_of

    return media_of(find_config(model.name or "", model.revision, model.trust_remote_code)[0])


class SourceEncoder:
    """The `first` row decides how the others are read. `tally` counts what became of them."""

    def __init__(self, first: Row, source: Source, opened: OpenedSource, spec: Spec, tokenizer: Any) -> None:
        self.source, self.opened, self.spec, self.row_format = source, opened, spec, row_format_of(spec)
        self.first = self._chosen_fields(first)
        self.encoder: Encoder | PlainEncoder
        if spec.has_plain_inputs:
            self.encoder = PlainEncoder(tokenizer, spec)
        else:
            self.encoder = Encoder(tokenizer, spec, stop_tokens(spec.model, tokenizer))
        self.tally = self.encoder.tally
        self.reader = self.row_format.reader(self._text_of(self.first), source, self.encoder.context_separator)
        takes = tuple if spec.has_plain_inputs else cache(partial(_media_that_it_takes, spec.model))
        self.reader.media = RowMedia(source, spec.model.media, takes, not head_of(spec).predicts_tokens)

    def _chosen_fields(self, row: Row) -> Row:
        return only(row, self.source.only_fields) if self.source.only_fields else row

    def _text_of(self, row: Row) -> Row:
        return without(row, self.row_format.own_columns(row, self.source))

    def _read(self, row: Row, remarks: Remarks) -> tuple[Fields, Content]:
        if BROKEN in row.fields:
            raise Refusal(f"{row.where}: {row.fields[BROKEN]}")
        row = self._chosen_fields(row)
        return self.row_format.read_fields(row, self.source, self.opened), self.reader.read(self._text_of(row), remarks)

    def encode(self, rows: Iterable[Row], on_bad_row: Callable[[str], None] | None = None) -> Iterator[EncodedRow]:
        """A row that would be refused is skipped if there is an `on_bad_row`, which is told why."""

        def skip(refusal: Refusal) -> None:
            if on_bad_row is None:
                raise refusal
            on_bad_row(refusal.problem)

        return self.encoder.encode((row for row in rows if row.fields), self._read, skip)

    def complete(self, summary: Summary) -> None:
        """Adds what became of the rows to what the cache has counted."""
        tally, source, spec = self.tally, self.source, self.spec
        if not summary.examples:
            raise nothing_to_train(tally, source, self.reader.columns, spec.data)
        summary.layout, summary.vocabulary = str(self.reader.columns), self.encoder.vocabulary
        summary.named_classes = self.row_format.declared_classes(self.first, source, self.opened)
        summary.rows, summary.dropped, summary.truncated = tally.rows, dict(tally.dropped), tally.truncated
        summary.notices = (*self.opened.notices, *notices(tally, source, spec, self.encoder.chat))
