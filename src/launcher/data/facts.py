"""What a plan records about its data."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from launcher.data import held_out, too_long
from launcher.data.corpus import Caches, Corpus
from launcher.data.media.items import NOUNS, in_order
from launcher.data.media.survey import Survey
from launcher.data.notices import TOO_LONG
from launcher.data.parsing.media import NeedsTower
from launcher.data.prepare import Progress, prepare
from launcher.data.schema import DataFacts
from launcher.data.step_sources import step_source_for
from launcher.data.step_sources.base import Selection
from launcher.errors import Refusal
from launcher.models.tokenizer import load_tokenizer
from launcher.spec.schema import Spec
from launcher.units import counted, size

_FEW_ROWS, _MOST_LOST = 10, 0.25


class PreparedData(NamedTuple):
    """A recipe's data once it is tokenised: what the plan records of it, and the examples."""

    facts: DataFacts
    corpus: Corpus


def prepare_data(spec: Spec, tokenizer: Any, progress: Progress | None = None) -> PreparedData:
    """The first image or recording starts it again, with the model's processor. The facts then name that medium."""
    try:
        return describe(prepare(spec, tokenizer, progress), spec)
    except NeedsTower as found:
        spec = spec.replace({"model.media": in_order({*spec.model.media, found.kind})})
        return prepare_data(spec, load_tokenizer(spec.model), progress)


def describe(caches: Caches, spec: Spec) -> PreparedData:
    corpus = Corpus(caches, spec)
    if spec.checkpoint.keep_best and not len(corpus.eval):
        key = "eval.patience" if spec.eval.patience else "checkpoint.keep_best"
        raise Refusal(
            f"{key} needs an evaluation loss, and no example is held out.",
            "Set eval.size or eval.path.",
        )
    if spec.data.too_long == "auto":
        _refuse_many_too_long(corpus, spec)
    notes = []
    for number, summary in enumerate(corpus.summaries):
        sampled = "first read: " if number < len(caches.streams) else ""
        told = [f"{sampled}{counted(summary.rows, 'row')} of {summary.layout}"]
        told += [f"{count:,} dropped ({reason})" for reason, count in summary.dropped.items()]
        told += [f"{summary.truncated:,} cut at {spec.data.max_length:,} tokens"] if summary.truncated else []
        told += [counted(count, NOUNS[kind]) for kind, count in summary.media.counts.items()]
        told += [f"each of at most {summary.media.most_tokens:,} tokens"] if summary.media.counts else []
        told += [f"{size(summary.copied_bytes)} of them copied into the cache"] if summary.copied_bytes else []
        notes.append(", ".join(told))
    sizes = corpus.train.sizes()
    target_share = sum(each.targets for each in corpus.summaries) / sum(each.tokens for each in corpus.summaries)
    steps = step_source_for(corpus, Selection.of(corpus.train, sizes), spec)
    # A step source may make longer examples than any that it was given.
    longest_made = math.ceil(steps.largest().sizes.max() / corpus.row_format.sequences)
    facts = DataFacts(
        train_caches=caches.train,
        eval_cache=caches.eval,
        streams=caches.streams,
        examples=len(corpus.train),
        eval_examples=len(corpus.eval),
        tokens=int(sizes.sum()),
        targets=round(sizes.sum() * target_share),
        longest=max(longest_made, *(summary.longest for summary in corpus.summaries)),
        steps=steps.total_steps,
        vocabulary=corpus.vocabulary,
        classes=corpus.classes,
        problem=corpus.row_format.problem,
        class_counts=corpus.row_format.class_counts(corpus),
        has_dialogues=corpus.has_dialogues,
        media=spec.model.media,
        media_survey=sum((summary.media for summary in corpus.summaries), Survey()),
        notes=tuple(notes),
        mix=tuple(_mix(corpus, spec, steps.total_steps)),
        notices=tuple(dict.fromkeys([*_notices(corpus), *_split_notices(corpus, spec), *corpus.row_format.notices()])),
    )
    return PreparedData(facts, corpus)


def _mix(corpus: Corpus, spec: Spec, steps: int) -> Iterator[str]:
    if len(corpus.sources) == 1:
        return
    counts, train = np.array(corpus.train.counts()), spec.train
    lengths = np.array([sizes.mean() for sizes in np.split(corpus.train.sizes(), np.cumsum(counts)[:-1])])
    unweighted = [each.size for each in corpus.streams] / lengths if corpus.streams else counts
    weights = np.array([weight for _, weight in corpus.mixture]) if corpus.mixture else unweighted
    of_examples, of_tokens = weights / weights.sum(), weights * lengths / (weights @ lengths)
    examples = steps * (train.global_batch_size or (train.global_batch_tokens or 0) / (of_examples @ lengths))
    for at, name in enumerate(spec.data.source_names):
        epochs = "" if corpus.streams else f", about {examples * of_examples[at] / counts[at]:.2g} epochs of it"
        yield f"{name} gives {of_examples[at]:.1%} of the examples and {of_tokens[at]:.1%} of the tokens{epochs}"


def _refuse_many_too_long(corpus: Corpus, spec: Spec) -> None:
    """Leaving out a few long rows loses little. Past that, what is left is no longer the data that was given."""
    for source, cache in zip(spec.data.entries, corpus.sources, strict=False):
        summary = cache.summary
        if (lost := summary.dropped.get(too_long.TOO_LONG, 0)) > max(_FEW_ROWS, _MOST_LOST * summary.rows):
            lacking = "prompt" if corpus.row_format.is_prompt_only else "response"
            raise Refusal(
                f"{lost:,} of the {summary.rows:,} rows of {source.path} have no whole {lacking} within "
                f"data.max_length={spec.data.max_length}, which is too many to leave out.",
                *(notice.partition(". ")[2] for notice in summary.notices if notice.startswith(TOO_LONG)),
                "Or choose: data.too_long=drop leaves them out, and data.too_long=cut trains responses with no end.",
            )


def _split_notices(corpus: Corpus, spec: Spec) -> Iterator[str]:
    for reason, count in corpus.left_out.items():
        yield f"Left out of training, as they are {reason}: {counted(count, 'example')}."
    if shared := held_out.overlap(corpus.train.keys(), corpus.eval.keys()):
        why = "too many rows share it to keep them apart" if spec.eval.keep_apart else "eval.keep_apart is false"
        yield (
            f"Overlap: {shared:,} of {counted(len(corpus.eval), 'evaluation example')} have a prompt that is trained "
            f"on too, as {why}. The evaluation may flatter the model."
        )


def _notices(corpus: Corpus) -> Iterator[str]:
    for number, summary in enumerate(corpus.summaries, 1):
        whose = f"Source {number}: " if len(corpus.sources) > 1 else ""
        whose = whose if number <= len(corpus.sources) else "Evaluation data: "
        yield from (whose + notice for notice in summary.notices)
