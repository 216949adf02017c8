"""Which examples `launch eval` scores: every row of data that is named, and otherwise none that the run trained on."""

from launcher.data.corpus import Corpus
from launcher.data.encode import Example
from launcher.errors import Refusal
from launcher.spec.schema import Spec
from launcher.units import counted

_NO_LIMIT = 2**24
_CLOSING = 4  # tokens that a cut may replace with a tokenizer's own ending


def is_named(spec: Spec) -> bool:
    """Whether the evaluation has data of its own, rather than examples held out of the training data."""
    return bool(spec.eval.path or spec.eval.split)


def rows_too_long(corpus: Corpus) -> int:
    summaries = [cache.summary for cache in corpus.eval.caches]
    dropped = [count for each in summaries for reason, count in each.dropped.items() if "data.max_length" in reason]
    return sum(dropped) + sum(each.truncated for each in summaries)


def with_whole_rows(spec: Spec, corpus: Corpus) -> Spec:
    """The training data is left out, since its longest row would now decide the plan."""
    source = spec.data.entries[0].model_dump(exclude={"weight"}) | {"split": spec.eval.split}
    if spec.eval.path and spec.eval.path != source["path"]:
        source |= {"path": spec.eval.path, "config": None}
    data = spec.data.model_dump() | source | {"sources": (), "limit": None, "max_length": _NO_LIMIT}
    return spec.replace({"data": data, **spec.chosen_objective.naming_classes(corpus.classes)})


def examples_cut(corpus: Corpus, spec: Spec) -> int:
    if not any(cache.summary.truncated for cache in corpus.eval.caches):
        return 0
    return sum(any(len(each.ids) == spec.data.max_length for each in example) for example in corpus.eval)


def rows_left_out(corpus: Corpus, spec: Spec) -> int:
    return sum(corpus.eval.caches[0].summary.dropped.values()) if is_named(spec) else 0


def refuse_trained_examples(corpus: Corpus, spec: Spec, of_run: Corpus, run_spec: Spec) -> None:
    """Another `eval.size` or `data.max_length` draws other examples to hold out."""
    length = max(1, min(spec.data.max_length, run_spec.data.max_length) - _CLOSING)

    def start(example: Example) -> bytes:
        return example[0].ids[:length].tobytes()

    held_out = set() if is_named(run_spec) else set(map(start, of_run.eval))
    if trained := sum(start(example) not in held_out for example in corpus.eval):
        raise Refusal(
            f"with these settings, {trained:,} of the {counted(len(corpus.eval), 'example')} to score were not held "
            "out of the run, which may have trained on them.",
            f"It held out {0 if is_named(run_spec) else len(of_run.eval):,}. For more, name other data with eval.path.",
        )
