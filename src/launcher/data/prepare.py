"""Tokenising a recipe's data once, into caches keyed by content, tokenizer and settings."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from launcher.data.cache import CACHE_FORMAT, READING, Summary, TokenCache, is_whole, write_tokens
from launcher.data.corpus import Caches
from launcher.data.encode import Encoder
from launcher.data.examples import EncodedRow, Fields
from launcher.data.formats import row_format_of
from launcher.data.media.files import COPIES
from launcher.data.notices import nothing_to_train, notices
from launcher.data.parsing.fields import only, without
from launcher.data.parsing.media import RowMedia
from launcher.data.parsing.reading import Content
from launcher.data.readers.sources import open_source
from launcher.data.rows import OpenedSource, Row
from launcher.data.tally import Remarks
from launcher.errors import Refusal
from launcher.files import building_folder, locked
from launcher.models.classifiers import appended_tokens
from launcher.models.heads import head_of
from launcher.models.tokenizer import stop_tokens
from launcher.spec.schema import Model, Source, Spec

_KEYS_THAT_CHANGE_TOKENS = {
    *("max_length", "too_long", "train_on", "special_tokens", "windows"),
    *("train_after_end", "tokenise_apart", "context_on_next_line"),
}

Progress = Callable[[str, int], None]
"""Called with a source's path and the rows read from it so far."""


def prepare(spec: Spec, tokenizer: Any, progress: Progress | None = None) -> Caches:
    sources = spec.data.entries
    if not sources:
        raise Refusal("nothing says what to train on.", "Set data.path to a file, folder, glob or hub id.")
    train = tuple(str(_cache(spec, source, tokenizer, spec.data.limit, progress)) for source in sources)
    if not (named := spec.eval.source_beside(sources[0])) or spec.eval.size == 0:
        return Caches(train=train)
    return Caches(train=train, eval=str(_cache(spec, named, tokenizer, None, progress)))


def _cache_key(spec: Spec, source: Source, opened: OpenedSource, tokenizer: Any, limit: int | None) -> str:
    """Of all that decides the tokens. Where the files lie does not, so a copy of them shares the cache."""
    head = head_of(spec)
    key = {
        "version": [CACHE_FORMAT, READING],
        "rows": [opened.fingerprint, opened.notices, opened.classes, limit],
        "source": source.model_dump(exclude={"path", "weight"}),
        "settings": spec.data.model_dump(include=_KEYS_THAT_CHANGE_TOKENS),
        "row format": row_format_of(spec).cache_key(),
        "tokenizer": [tokenizer.backend_tokenizer.to_str(), tokenizer.bos_token, tokenizer.eos_token],
        "template": [tokenizer.chat_template, spec.model.template_args, stop_tokens(spec.model, tokenizer)],
        "scored token": None if head.predicts_tokens else [tokenizer.pad_token_id, appended_tokens(tokenizer)],
    }
    return _digest(key | {"media": _media_key(spec, source)} if spec.model.media else key)


def _digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]


def _media_key(spec: Spec, source: Source) -> list[Any]:
    """The source's place counts here, since a copy of its rows may have other files beside it."""
    from launcher.models.processor import processor_files, processor_folder

    settings = [each.hex() for each in processor_files(processor_folder(spec.model))]
    return [spec.model.media, spec.data.max_image_tokens, spec.data.max_image_pixels, settings, source.path]


def _media_that_it_takes(model: Model) -> Sequence[str]:
    from launcher.models.config import find_config
    from launcher.models.towers import media_of

    return media_of(find_config(model.name or "", model.revision, model.trust_remote_code)[0])


def _cache(spec: Spec, source: Source, tokenizer: Any, limit: int | None, progress: Progress | None) -> Path:
    opened = open_source(source)
    folder = Path(spec.hardware.cache_dir, "tokens", _cache_key(spec, source, opened, tokenizer, limit))
    while is_whole(folder):
        # Another run may be using that cache, so changed images get a new one.
        if not (changes := spec.model.media and TokenCache(folder).changed_files()):
            return folder
        folder = folder.with_name(_digest([folder.name, changes]))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock"), wait=True):
            if not is_whole(folder):  # another process may have filled it while this one waited
                rows = opened.rows(partial(row_format_of(spec).understands, source=source))
                with building_folder(folder) as unfinished:
                    _fill(unfinished, _reported(islice(rows, limit), source, progress), source, opened, spec, tokenizer)
    except OSError as error:
        raise Refusal(f"cannot write the token cache {folder}: {error.strerror}.", "Set hardware.cache_dir.") from None
    return folder


def _reported(rows: Iterator[Row], source: Source, progress: Progress | None) -> Iterator[Row]:
    for count, row in enumerate(rows, 1):
        if progress and count % 500 == 0:
            progress(source.path or "", count)
        if source.only_fields and row.fields:
            row = only(row, source.only_fields)
        if row.fields:
            yield row


def _write_with_media(folder: Path, encoded: Iterator[EncodedRow], encoder: Encoder, source: Source) -> Summary:
    from launcher.data.media.inspecting import Inspector
    from launcher.data.media.samples import prove_tokens

    processing = encoder.processing
    assert processing
    prove_tokens(encoder)
    encoder.inspector = Inspector(processing, source, folder / COPIES)
    with closing(encoder.inspector):
        summary = write_tokens(
            folder, encoded, encoder.added_tokens, lambda media: processing.span(media.kind, media.size).input_bytes
        )
    summary.copied_bytes = encoder.inspector.finder.copied_bytes
    return summary


def _fill(folder: Path, rows: Iterator[Row], source: Source, opened: OpenedSource, spec: Spec, tokenizer: Any) -> None:
    """A row becomes its format's fields and its text; the text becomes tokens; both go into the cache."""
    first = next(rows, None)
    if first is None:
        raise Refusal(f"{source.path} holds no rows{f' in the split {source.split}' if source.split else ''}.")
    row_format, encoder = row_format_of(spec), Encoder(tokenizer, spec, stop_tokens(spec.model, tokenizer))
    tally = encoder.tally

    def text_of(row: Row) -> Row:
        return without(row, row_format.own_columns(row, source))

    reader = row_format.reader(text_of(first), source, encoder.context_separator)
    is_scored = not head_of(spec).predicts_tokens
    reader.media = RowMedia(source, spec.model.media, cache(partial(_media_that_it_takes, spec.model)), is_scored)

    def read(row: Row, remarks: Remarks) -> tuple[Fields, Content]:
        return row_format.read_fields(row, source, opened), reader.read(text_of(row), remarks)

    encoded = encoder.encode(chain([first], rows), read)
    if encoder.processing:
        summary = _write_with_media(folder, encoded, encoder, source)
    else:
        summary = write_tokens(folder, encoded, encoder.added_tokens)
    if not summary.examples:
        raise nothing_to_train(tally, source, reader.columns, spec.data)
    summary.layout, summary.vocabulary = str(reader.columns), encoder.vocabulary
    summary.named_classes = row_format.declared_classes(first, source, opened)
    summary.rows, summary.dropped, summary.truncated = tally.rows, dict(tally.dropped), tally.truncated
    summary.notices = (*opened.notices, *notices(tally, source, spec, encoder.chat))
    (folder / "summary.json").write_text(summary.model_dump_json(indent=2), encoding="utf-8")
