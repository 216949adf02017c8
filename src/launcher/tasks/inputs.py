"""What a run reads: the model's commit, its weights, and the tokenised data."""

from launcher.data import facts
from launcher.data.cache import READING
from launcher.data.corpus import Caches, Corpus
from launcher.data.difference import describe_difference
from launcher.data.facts import PreparedData
from launcher.data.prepare import Progress
from launcher.data.schema import DataFacts
from launcher.errors import Refusal
from launcher.models import hub
from launcher.models.tokenizer import load_tokenizer
from launcher.plan.schema import Plan
from launcher.spec.schema import EVAL_SOURCE_KEYS, Spec


def pin_revision(spec: Spec, fetch: bool = True) -> Spec:
    """Without `fetch`, only if the cache knows the commit."""
    name = spec.model.name
    if not name or hub.is_local(name):
        return spec
    if not fetch:
        cached = hub.cached_file(name, spec.model.revision, "config.json")
        return spec.replace({"model.revision": cached.parent.name}) if cached else spec
    return spec.replace({"model.revision": hub.snapshot(name, spec.model.revision, weights=False).name})


def prepare_data(spec: Spec, progress: Progress | None = None) -> PreparedData:
    return facts.prepare_data(spec, load_tokenizer(spec.model), progress)


def with_commits(spec: Spec, data: DataFacts) -> Spec:
    """A stream from the hub stays at the commit at which it began."""
    if not any(commits := [each.commit for each in data.streams]):
        return spec
    if spec.data.path:
        return spec.replace({"data.revision": commits[0]})
    pairs = zip(spec.data.sources, commits, strict=True)
    return spec.replace({"data.sources": tuple(source.model_dump() | {"revision": commit} for source, commit in pairs)})


def cached_data(data: DataFacts | None, spec: Spec) -> PreparedData | None:
    """None if nothing was tokenised, or the caches are gone, as after a move to another machine."""
    caches = data and Caches(train=data.train_caches, eval=data.eval_cache, streams=data.streams)
    return facts.describe(caches, spec) if caches and caches.exist() else None


def data_to_go_on_with(
    spec: Spec, begun: Plan, progress: Progress | None = None, allow_changes: bool = False
) -> PreparedData:
    """A run keeps the tokens that an earlier release made for it, even if this one reads the same rows otherwise."""
    keys = ("data", *EVAL_SOURCE_KEYS)
    kept = all(spec.get(key) == begun.spec.get(key) for key in keys) and cached_data(begun.data, spec)
    if begun.data and spec.data.stream == "auto":  # it goes on as it began, whatever has become of the sizes
        spec = spec.replace({"data.stream": bool(begun.data.streams)})
    if not kept or any(summary.reading == READING for summary in kept.corpus.summaries):
        return prepare_data(spec, progress)
    try:
        now = prepare_data(spec, progress)
    except Refusal as refusal:
        why = f"A new run would be refused: {refusal.problem}"
    else:
        if allow_changes or now.corpus.fingerprint() == kept.corpus.fingerprint():
            return now
        why = f"The data now gives others ({'; '.join(describe_difference(kept.facts, now.facts))}). "
        why += "--allow-changes takes those."
    notice = f"Going on with the tokens that the run began with. {why}"
    return PreparedData(kept.facts.model_copy(update={"notices": (notice,)}), kept.corpus)


def find_data(plan: Plan) -> PreparedData:
    """Where the launcher has not tokenised, one rank does; the others wait on a file lock, not a collective."""
    return cached_data(plan.data, plan.spec) or prepare_data(plan.spec)


def find_corpus(plan: Plan) -> Corpus:
    return find_data(plan).corpus


def fetch_weights(spec: Spec) -> None:
    for name, revision in ((spec.model.name, spec.model.revision), (spec.frozen_model, None)):
        if name:
            hub.snapshot(name, revision, weights=True)
