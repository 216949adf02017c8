"""Tokenising a recipe's data once, into caches keyed by content, tokenizer and settings."""

import hashlib
import json
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from launcher.data import formats
from launcher.data.cache import CACHE_FORMAT, READING, is_whole, write_tokens
from launcher.data.corpus import Caches
from launcher.data.encode import Encoder
from launcher.data.fields import only
from launcher.data.labels import Labels, placeholder_classes
from launcher.data.notices import nothing_to_train, notices
from launcher.data.reading import Reader
from launcher.data.rows import Opened, Row
from launcher.data.sources import open_source
from launcher.errors import Refusal
from launcher.files import building_folder, locked
from launcher.models.scores import appended_tokens
from launcher.models.tokenizer import stop_tokens
from launcher.spec.schema import Source, Spec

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


def _cache(spec: Spec, source: Source, tokenizer: Any, limit: int | None, progress: Progress | None) -> Path:
    opened, stops = open_source(source), stop_tokens(spec.model, tokenizer)
    objective = spec.chosen_objective
    pairs = objective.pairs
    key = [
        *(CACHE_FORMAT, READING, opened.fingerprint, opened.notices, source.model_dump(exclude={"path", "weight"})),
        *(tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token),
        *(spec.model.template_args, spec.data.max_length, spec.data.train_on, pairs, limit),
        *(
            stops,
            spec.data.too_long,
            spec.data.special_tokens,
            spec.data.model_dump(include={"train_after_end", "tokenise_apart", "context_on_next_line", "windows"}),
            objective.labels,
            objective.scores and tokenizer.pad_token_id,
        ),
        *(objective.scores, opened.classes, placeholder_classes(objective.named_classes)),
        *(appended_tokens(tokenizer) if objective.scores else ()),
    ]
    folder = Path(spec.hardware.cache_dir, "tokens", hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24])
    if is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock"), wait=True):
            if not is_whole(folder):  # another process may have filled it while this one waited
                rows = opened.rows(lambda names: formats.match(names, source, pairs) is not None)
                with building_folder(folder) as partial:
                    rows = _reported(islice(rows, limit), source, progress)
                    _fill(partial, rows, source, spec, Encoder(tokenizer, spec, stops), opened)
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


def _fill(folder: Path, rows: Iterator[Row], source: Source, spec: Spec, encoder: Encoder, opened: Opened) -> None:
    first = next(rows, None)
    if first is None:
        raise Refusal(f"{source.path} holds no rows{f' in the split {source.split}' if source.split else ''}.")
    pairs, tally = spec.chosen_objective.pairs, encoder.tally
    kind = spec.chosen_objective.labels
    labels = (
        Labels(source, kind, opened.classes, placeholder_classes(spec.chosen_objective.named_classes)) if kind else None
    )
    row_format = formats.detect(labels.without(first) if labels else first, source, pairs)
    if kind == "verdict" and "text" in row_format.fields:
        raise Refusal(f"objective={spec.objective} needs a prompt and a response, and {source.path} is plain text.")
    # A label is of the last response.
    reader = Reader(
        row_format, source, pairs, "last" if labels else spec.data.train_on, encoder.context_separator, labels
    )
    summary = write_tokens(folder, encoder.encode(chain([first], rows), reader), encoder.added_tokens)
    if not summary.examples:
        raise nothing_to_train(tally, source, row_format, spec.data)
    summary.layout, summary.vocabulary = str(row_format), encoder.vocabulary
    summary.named_classes = tuple(opened.classes.get(labels.field(first.fields) or "", ())) if labels else ()
    summary.rows, summary.dropped, summary.truncated = tally.rows, dict(tally.dropped), tally.truncated
    summary.notices = (*opened.notices, *notices(tally, source, spec, encoder.chat))
    (folder / "summary.json").write_text(summary.model_dump_json(indent=2), encoding="utf-8")
