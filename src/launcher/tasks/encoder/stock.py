"""transformers' own class for a recipe's model and head, with what is trained of it."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import nn

from launcher.errors import Refusal, first_line
from launcher.models import hub
from launcher.models.changes import with_changes
from launcher.models.classifiers import head_settings
from launcher.models.config import find_config, for_training
from launcher.models.heads import head_of
from launcher.spec.schema import Spec
from launcher.tasks.head_classes import is_classifier


def base_config(spec: Spec) -> Any:
    return find_config(spec.model.name or "", spec.model.revision, spec.model.trust_remote_code)[0]


def embeds(spec: Spec) -> bool:
    return spec.chosen_objective.head == "embedding"


def auto_class(spec: Spec) -> Any:
    if embeds(spec):
        has_decoder_too = spec.model.family == "encoder_decoder" or base_config(spec).model_type.endswith("t5")
        return transformers.AutoModelForTextEncoding if has_decoder_too else transformers.AutoModel
    return getattr(transformers, head_of(spec).auto_class or "AutoModelForSeq2SeqLM")


def config_of(spec: Spec, classes: Sequence[str], as_result: bool = False) -> Any:
    """A result has the base's dropout, which training goes without."""
    own = base_config(spec)
    config = with_changes(own, spec.model.config) if as_result else for_training(own, spec.model)
    if head_of(spec).auto_class:
        config.update({"problem_type": None} | head_settings(classes, None, spec.chosen_objective.problem))
    return config


def from_config(spec: Spec, config: Any) -> Any:
    kind = auto_class(spec)
    try:
        return kind.from_config(config, dtype=torch.float32, trust_remote_code=spec.model.trust_remote_code)
    except (ValueError, ImportError) as error:
        raise Refusal(
            f"transformers has no {kind.__name__} for {config.model_type}: {first_line(error)[:100]}"
        ) from None


def empty(spec: Spec, classes: Sequence[str]) -> Any:
    with torch.device("meta"):
        return from_config(spec, config_of(spec, classes))


def new_modules(model: Any) -> list[str]:
    """A classifier's head, with the pooler under it. They are trained whatever the method is."""
    if not type(model).__name__.endswith("ForSequenceClassification"):
        return []
    names = [name for name, module in model.named_children() if module is not model.base_model]
    names += [f"{model.base_model_prefix}.pooler"] if getattr(model.base_model, "pooler", None) else []
    return [name for name in names if list(model.get_submodule(name).parameters())]


def load(spec: Spec, classes: Sequence[str], as_result: bool = False) -> Any:
    """Weights stay views of their files, as they are stored. A new head is drawn from torch's generator."""
    folder = hub.snapshot(spec.model.name or "", spec.model.revision, weights=True)
    model, report = auto_class(spec).from_pretrained(
        folder,
        config=config_of(spec, classes, as_result),
        dtype="auto",
        trust_remote_code=spec.model.trust_remote_code,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    new = tuple(f"{name}." for name in (*new_modules(model), "pooler"))
    unfilled = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if lacking := sorted(name for name in unfilled if not name.startswith(new)):
        raise Refusal(f"{folder} has no weights for {', '.join(lacking[:3])}, which would start out random.")
    return model


def choose_trained(model: Any, spec: Spec) -> None:
    """Adds any adapters, and freezes the rest."""
    from launcher.models.adapters import add_adapters
    from launcher.models.partial import train_only

    new = new_modules(model)
    if spec.method != "full":
        add_adapters(model, spec.lora.model_copy(update={"also_train": (*spec.lora.also_train, *new)}))
    elif spec.model.train_only:
        train_only(model, spec.model.train_only)
    for name in new:
        model.get_submodule(name).requires_grad_(True)
    if isinstance(pooler := getattr(model, "pooler", None), nn.Module) and embeds(spec):
        pooler.requires_grad_(False)  # its output is never read


def gives_one_score(spec: Spec) -> bool:
    config = base_config(spec)
    return is_classifier(config) and config.num_labels == 1
