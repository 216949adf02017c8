"""Which examples `launch eval` scores: every row of data that is named, and otherwise none that the run trained on."""

from collections.abc import Sequence

from launcher.data import held_out
from launcher.data.corpus import Corpus
from launcher.data.examples import Example
from launcher.errors import Refusal
from launcher.models.heads import head_of
from launcher.spec.schema import Spec
from launcher.units import counted

_NO_LIMIT = 2**24
_CLOSING = 4  # tokens that a cut may replace with a tokenizer's own ending


def rows_too_long(corpus: Corpus) -> int:
    summaries = [cache.summary for cache in corpus.eval.caches]
    dropped = [count for each in summaries for reason, count in each.dropped.items() if "data.max_length" in reason]
    return sum(dropped) + sum(each.truncated for each in summaries)


def without_training_data(spec: Spec, classes: Sequence[str]) -> Spec:
    """The named evaluation data takes its place, and is cut so that no row is refused for its length."""
    named = spec.eval.source_beside(spec.data.entries[0])
    assert named
    data = spec.data.model_dump() | named.model_dump() | {"sources": (), "limit": None, "too_long": "cut"}
    data |= {"min_length": 1, "deduplicate": False, "stream": False}
    evaluation = spec.eval.model_dump() | named.model_dump()
    return spec.replace({"data": data, "eval": evaluation, **spec.chosen_objective.naming_classes(classes)})


def with_whole_rows(spec: Spec, classes: Sequence[str]) -> Spec:
    """The training data is left out, since its longest row would now decide the plan."""
    return without_training_data(spec, classes).replace({"data.max_length": _NO_LIMIT})


def examples_cut(corpus: Corpus, spec: Spec) -> int:
    if not any(cache.summary.truncated for cache in corpus.eval.caches):
        return 0
    if spec.data.too_long == "auto" and head_of(spec).predicts_tokens:  # it keeps only whole responses
        return 0
    return sum(any(len(each.ids) == spec.data.max_length for each in example.sequences) for example in corpus.eval)


def rows_left_out(corpus: Corpus, spec: Spec) -> int:
    return sum(corpus.eval.caches[0].summary.dropped.values()) if spec.eval.is_named else 0


def trained_prompts(corpus: Corpus, of_run: Corpus) -> int:
    """How many of the examples to score have a prompt that the run trained on."""
    return held_out.overlap(of_run.train.keys(), corpus.eval.keys())


def refuse_trained_examples(corpus: Corpus, spec: Spec, of_run: Corpus, run_spec: Spec) -> None:
    """Another `eval.size` or `data.max_length` draws other examples to hold out."""
    length = max(1, min(spec.data.max_length, run_spec.data.max_length) - _CLOSING)

    def start(example: Example) -> bytes:
        sequence = example.sequences[0]
        return sequence.ids[:length].tobytes() + "".join(each.digest for each in sequence.media).encode()

    unseen = set() if run_spec.eval.is_named else set(map(start, of_run.eval))
    if trained := sum(start(example) not in unseen for example in corpus.eval):
        raise Refusal(
            f"with these settings, {trained:,} of the {counted(len(corpus.eval), 'example')} to score were not held "
            "out of the run, which may have trained on them.",
            f"It held out {0 if run_spec.eval.is_named else len(of_run.eval):,}.",
            "For more, name other data with eval.path.",
        )
