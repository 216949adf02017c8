"""Tokenising a recipe's data once, into caches keyed by content, tokenizer and settings."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from launcher.data.cache import CACHE_FORMAT, READING, Summary, TokenCache, is_whole, write_tokens
from launcher.data.corpus import Caches
from launcher.data.encode import Encoder
from launcher.data.examples import EncodedRow
from launcher.data.formats import row_format_of
from launcher.data.media.files import COPIES
from launcher.data.media.items import Media
from launcher.data.plain_encoder import PlainEncoder
from launcher.data.readers.sources import open_source
from launcher.data.rows import OpenedSource, Row
from launcher.data.schema import Streamed
from launcher.data.source_encoder import SourceEncoder
from launcher.data.stream.blocks import Blocks
from launcher.data.stream.listing import Listing, is_streamed
from launcher.errors import Refusal
from launcher.files import building_folder, locked
from launcher.models.classifiers import appended_tokens
from launcher.models.heads import head_of
from launcher.models.tokenizer import stop_tokens
from launcher.spec.schema import Source, Spec
from launcher.units import counted

_KEYS_THAT_CHANGE_TOKENS = {
    *("max_length", "too_long", "train_on", "special_tokens", "windows"),
    *("train_after_end", "tokenise_apart", "context_on_next_line"),
}

_TRIES = 3  # of a read, while someone waits for the plan
Progress = Callable[[str, int], None]
"""Called with a source's path and the rows read from it so far."""


def prepare(spec: Spec, tokenizer: Any, progress: Progress | None = None) -> Caches:
    sources = spec.data.entries
    if not sources:
        raise Refusal("nothing says what to train on.", "Set data.path to a file, folder, glob or hub id.")
    if is_streamed(spec):
        train, streams = zip(*(_sample(spec, number, tokenizer) for number in range(len(sources))), strict=True)
    else:
        train, streams = tuple(_cache(spec, source, tokenizer, spec.data.limit, progress) for source in sources), ()
    named = spec.eval.source_beside(sources[0]) if spec.eval.size != 0 else None
    evaluation = str(_cache(spec, named, tokenizer, None, progress)) if named else None
    return Caches(train=tuple(map(str, train)), eval=evaluation, streams=streams)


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
    if spec.has_plain_inputs:
        key["plain"] = PlainEncoder(tokenizer, spec).cache_key()
    return _digest(key | {"media": _media_key(spec, source)} if spec.model.media else key)


def _digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]


def _media_key(spec: Spec, source: Source) -> list[Any]:
    """The source's place counts here, since a copy of its rows may have other files beside it."""
    from launcher.models.processor import processor_files, processor_folder

    settings = [each.hex() for each in processor_files(processor_folder(spec.model))]
    return [spec.model.media, spec.data.max_image_tokens, spec.data.max_image_pixels, settings, source.path]


def _cache(spec: Spec, source: Source, tokenizer: Any, limit: int | None, progress: Progress | None) -> Path:
    opened = open_source(source)
    folder = Path(spec.hardware.cache_dir, "tokens", _cache_key(spec, source, opened, tokenizer, limit))
    while is_whole(folder):
        # Another run may be using that cache, so changed images get a new one.
        if not (changes := spec.model.media and TokenCache(folder).changed_files()):
            return folder
        folder = folder.with_name(_digest([folder.name, changes]))
    understands = partial(row_format_of(spec).understands, source=source)

    def write(unfinished: Path) -> Summary:
        rows = _reported(islice(opened.rows(understands), limit), source, progress)
        if (first := next((row for row in rows if row.fields), None)) is None:
            raise Refusal(f"{source.path} holds no rows{f' in the split {source.split}' if source.split else ''}.")
        encoder = SourceEncoder(first, source, opened, spec, tokenizer)
        return _write(unfinished, encoder.encode(chain([first], rows)), encoder)

    return _filled(folder, write)


def _sample(spec: Spec, number: int, tokenizer: Any) -> tuple[Path, Streamed]:
    """A streamed source's first block, from which the held-out examples are drawn. Many of those take more blocks."""
    source, train = spec.data.entries[number], spec.train
    listing, held_out = Listing(source, spec), spec.eval.size
    least = 1 if spec.eval.is_named or held_out == "auto" else 1 + 2 * int(held_out)
    streamed = Streamed(
        fingerprint=listing.fingerprint(), files=len(listing.shards), size=listing.size, commit=listing.commit
    )
    order = [streamed.fingerprint, number, train.seed, train.shuffle, least, spec.data.max_bad_rows]
    key = _cache_key(
        spec, source, OpenedSource(_digest(order), lambda _: iter(()), tuple(listing.notices)), tokenizer, None
    )

    def write(unfinished: Path) -> Summary:
        blocks = Blocks(listing, number, spec, tokenizer, tries=_TRIES)
        rows, faults = blocks.read()
        while len(rows) < least and not blocks.is_at_end:
            more = blocks.read()
            rows, faults = rows + more.rows, faults + more.faults
        summary = _write(unfinished, rows, blocks.encoder)
        if faults:
            summary.notices += (f"Skipped {counted(len(faults), 'bad row')} so far. The first is {faults[0]}",)
        return summary

    return _filled(Path(spec.hardware.cache_dir, "tokens", key), write), streamed


def _filled(folder: Path, write: Callable[[Path], Summary]) -> Path:
    if is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock"), wait=True):
            if not is_whole(folder):  # another process may have filled it while this one waited
                with building_folder(folder) as unfinished:
                    summary = write(unfinished).model_dump_json(indent=2)
                    (unfinished / "summary.json").write_text(summary, encoding="utf-8")
    except OSError as error:
        raise Refusal(f"cannot write the token cache {folder}: {error.strerror}.", "Set hardware.cache_dir.") from None
    return folder


def _reported(rows: Iterator[Row], source: Source, progress: Progress | None) -> Iterator[Row]:
    for count, row in enumerate(rows, 1):
        if progress and count % 500 == 0:
            progress(source.path or "", count)
        yield row


def _write_with_media(folder: Path, encoded: Iterable[EncodedRow], encoder: Encoder, source: Source) -> Summary:
    from launcher.data.media.inspecting import Inspector
    from launcher.data.media.samples import prove_tokens

    processing = encoder.processing
    assert processing
    prove_tokens(encoder)
    encoder.inspector = Inspector(processing, source, folder / COPIES)

    def input_bytes(media: Media) -> int:
        return processing.span(media.kind, media.size).input_bytes

    with closing(encoder.inspector):
        summary = write_tokens(folder, source.path or "", encoded, encoder.added_tokens, input_bytes)
    summary.copied_bytes = encoder.inspector.finder.copied_bytes
    return summary


def _write(folder: Path, encoded: Iterable[EncodedRow], of_source: SourceEncoder) -> Summary:
    encoder, source = of_source.encoder, of_source.source
    if isinstance(encoder, Encoder) and encoder.processing:
        summary = _write_with_media(folder, encoded, encoder, source)
    else:
        summary = write_tokens(folder, source.path or "", encoded, encoder.added_tokens)
    of_source.complete(summary)
    return summary
