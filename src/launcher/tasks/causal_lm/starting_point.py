"""What a new run takes from the model or adapter that it starts from, and what it refuses about them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from launcher.data.corpus import Corpus
from launcher.data.media.processing import Processing
from launcher.data.media.samples import short_sample
from launcher.errors import Refusal
from launcher.models import hub
from launcher.models.adapter_files import StartingAdapter
from launcher.models.adapters import TRAINED, add_adapters
from launcher.models.classifiers import SCORE
from launcher.models.config import find_config
from launcher.models.heads import head_of
from launcher.models.loading.load import empty_model
from launcher.models.loading.stored import stored_tensors
from launcher.models.tokenizer import load_tokenizer
from launcher.models.towers import media_of
from launcher.models.untrained import untrained_tokens
from launcher.models.vocabulary import embedding_names, has_tied_head, vocabulary_size
from launcher.spec.schema import Medium, Model, Spec
from launcher.tasks.head_classes import with_classes_of_head


def _config(spec: Spec) -> Any:
    return find_config(spec.model.name or "", spec.model.revision, spec.model.trust_remote_code)[0]


def _empty_model(spec: Spec) -> Any:
    return empty_model(_config(spec), spec.model.trust_remote_code, whole=bool(spec.model.media))


def _leaves(names: Sequence[str]) -> list[str]:
    return [name.rpartition(".")[2] for name in names]


def resolved(spec: Spec) -> Spec:
    """With the starting adapter's shape and config and a head's classes. Added tokens get their embeddings trained."""
    if spec.model.adapter:
        adapter = StartingAdapter(spec)
        spec = spec.replace(adapter.settings() | {"model.config": spec.model.config or adapter.model_config()})
    if spec.model.new_tokens and spec.method != "full":
        names = _leaves(embedding_names(_empty_model(spec)))[: 2 if head_of(spec).predicts_tokens else 1]
        spec = spec.replace({"lora.also_train": tuple(dict.fromkeys([*spec.lora.also_train, *names]))})
    return with_classes_of_head(spec, _config(spec), StartingAdapter(spec).changes() if spec.model.adapter else {})


def with_media(spec: Spec, media: tuple[Medium, ...], has_begun: bool) -> Spec:
    """With the towers that the data needs. Some models have another class with them, and so other names."""
    if media == spec.model.media:
        return spec
    changed = spec.replace({"model.media": media})
    if not has_begun:
        return resolved(changed)
    if spec.model.train_towers or type(_empty_model(spec)) is not type(_empty_model(changed)):
        raise Refusal(
            f"the data has {' and '.join(media)}, and this run's checkpoints are of the model without that tower.",
            "Give the run's result as model.name, in a new run or to `launch eval`.",
        )
    return changed


def has_trained_head(spec: Spec) -> bool:
    if spec.model.adapter and f"{SCORE}.weight" in StartingAdapter(spec).whole_weights:
        return True
    return bool(
        stored_tensors(hub.snapshot(spec.model.name or "", spec.model.revision, weights=True), f"{SCORE}.weight")
    )


def check(spec: Spec, corpus: Corpus) -> list[str]:
    """Refuse now what the workers would find wrong with the weights after a wait in the queue. Returns warnings."""
    adapter = StartingAdapter(spec) if spec.model.adapter else None
    if spec.frozen_model:
        check_reference(spec)
    if adapter:
        _check_adapter_fits(spec, adapter, corpus)
    _check_padded_vocabulary(spec, corpus)
    _check_tokens_are_learned(spec, corpus, adapter.whole_weights if adapter else {})
    if not (other := adapter and adapter.other_base()):
        return []
    return [
        f"The adapter was made for {other}, and model.name is {spec.model.name}. Unless those are the same weights, "
        "it does not do here what it was trained to."
    ]


def _check_padded_vocabulary(spec: Spec, corpus: Corpus) -> None:
    """An adapter holds new rows only if it trains the embeddings."""
    if spec.method == "full" or spec.model.vocabulary_multiple == 1 or spec.model.new_tokens:
        return
    if corpus.vocabulary > (rows := vocabulary_size(_empty_model(spec))):
        raise Refusal(
            f"model.vocabulary_multiple would grow the embeddings from {rows:,} rows to {corpus.vocabulary:,}, "
            "and adapters leave the base as it is.",
            "Remove it, or use method=full.",
        )


def _check_adapter_fits(spec: Spec, adapter: StartingAdapter, corpus: Corpus) -> None:
    model = _empty_model(spec)
    if (rows := max(adapter.vocabulary_size or vocabulary_size(model), corpus.vocabulary)) != vocabulary_size(model):
        model.resize_token_embeddings(rows, mean_resizing=False)
    head_of(spec).build(model, corpus.classes, None)
    add_adapters(model, spec.lora, towers=spec.model.trained_towers)
    adapter.fill(model.to("meta"), [TRAINED])


def _check_same_media(spec: Spec, role: str) -> None:
    """Both models get the same tensors, and each must fill the same tokens from them."""

    def shapes(model: Model) -> Any:
        config = find_config(model.name or "", model.revision, model.trust_remote_code)[0]
        if not set(spec.model.media) <= set(media_of(config)):
            return None
        as_saved = spec.replace({"model": model.model_dump(), "data.max_image_tokens": None})
        spans, inputs = Processing(as_saved).run(short_sample(spec.model.media).media)
        return [span.ids.tolist() for span in spans], {name: each.numpy().tobytes() for name, each in inputs.items()}

    own = spec.model.model_copy(update={"adapter": None})
    if shapes(own) != shapes(own.model_copy(update={"name": spec.frozen_model, "revision": None})):
        raise Refusal(
            f"the {role} {spec.frozen_model} does not take {' and '.join(spec.model.media)} as the model does.",
            f"Choose a {role} with the model's processor.",
        )


def check_reference(spec: Spec) -> None:
    """It reads the model's token ids, so they must mean the same to it. Either may have tokens that were added."""
    trusted, role = spec.model.trust_remote_code, "teacher" if spec.teacher else "reference"
    if spec.model.media:
        _check_same_media(spec, role)
    if not any(hub.snapshot(spec.frozen_model or "", None, weights=False).glob("tokenizer*")):
        sizes = {
            each.get_text_config().vocab_size
            for each in (_config(spec), find_config(spec.frozen_model or "", None, trusted)[0])
        }
        if len(sizes) > 1:
            raise Refusal(
                f"the {role} {spec.frozen_model} has another vocabulary size, and no tokenizer to show its token ids.",
                "Copy the tokenizer files that it was trained with into its folder.",
            )
        return
    tokenizers = load_tokenizer(spec.model), load_tokenizer(Model(name=spec.frozen_model, trust_remote_code=trusted))
    own, theirs = (each.get_vocab() for each in tokenizers)
    added = {token for each in tokenizers for token in each.get_added_vocab()}
    for token in sorted(own | theirs, key=(own | theirs).__getitem__):
        is_new = token in added and not (token in own and token in theirs)  # or a reserved one, renamed
        if own.get(token) != theirs.get(token) and not is_new:
            raise Refusal(
                f"the {role} has another tokenizer: {token!r} is token {theirs.get(token, 'nothing')} there, "
                f"and {own.get(token, 'nothing')} in the model's.",
                f"It would be given text that it cannot read. Choose a {role} with the model's tokenizer.",
            )


def _check_tokens_are_learned(spec: Spec, corpus: Corpus, from_adapter: dict[str, Tensor]) -> None:
    """Adapters cannot teach a model a token whose embedding was never trained."""
    used = {index: token for summary in corpus.summaries for index, token in summary.special_tokens.items()}
    if spec.method == "full" or not head_of(spec).predicts_tokens or not used:
        return
    tokenizer, model = load_tokenizer(spec.model), _empty_model(spec)
    used.pop(tokenizer.bos_token_id if tokenizer.bos_token_id != tokenizer.eos_token_id else -1, None)
    names = embedding_names(model)
    trains_inputs, trains_head = (
        any(f".{name}".endswith(f".{each}") for each in spec.lora.also_train) for name in names
    )
    if has_tied_head(model) and not spec.lora.untie_head:
        trains_inputs = trains_head = trains_inputs or trains_head
    folder = hub.snapshot(spec.model.name or "", spec.model.revision, weights=True)
    inputs, head = (
        [from_adapter[key]] if (key := f"{name}.weight") in from_adapter else stored_tensors(folder, f"{leaf}.weight")
        for name, leaf in zip(names, _leaves(names), strict=True)
    )
    # An output must win over every other token. An input only has to differ from the others that the data uses.
    specials = [*tokenizer.get_added_vocab().values(), -1]
    unlearned = [] if trains_head else untrained_tokens(head or inputs, used, specials)
    unlearned = unlearned or ([] if trains_inputs else untrained_tokens(inputs, used, used))
    if unlearned:
        raise Refusal(
            f"the data uses {', '.join(used[index] for index in unlearned[:4])}, "
            f"which {spec.model.name} never learned.",
            "Adapters leave its embeddings and output head frozen, and it needs both to tell these apart and to stop.",
            f"Add lora.also_train={','.join(_leaves(names))}, or use model.chat_template=plain, "
            "or an instruction-tuned model.",
        )
