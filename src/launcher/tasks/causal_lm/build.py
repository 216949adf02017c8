"""Building the language model that a recipe describes: its head, its adapters, what is frozen, and its reference."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from launcher.kernels.mixers import call_projections
from launcher.models import adapters, experts, hub
from launcher.models.adapter_files import StartingAdapter
from launcher.models.config import for_training, read_config
from launcher.models.fp32_weights import hold_frozen_ones_in_fp32
from launcher.models.heads import head_of
from launcher.models.loading.load import load_mapped
from launcher.models.partial import train_only
from launcher.models.towers import reached_modules, tower_modules
from launcher.models.vocabulary import has_tied_head, resize_vocabulary, untie_head, vocabulary_size
from launcher.spec.schema import Spec
from launcher.tasks.causal_lm.model import LanguageModel

Loader = Callable[[str, str | None], Any]
"""From a model's name and revision to the model."""


def mapped_loader(spec: Spec, dtype: torch.dtype) -> Loader:
    def load(name: str, revision: str | None) -> Any:
        folder, trusted = hub.snapshot(name, revision, weights=True), spec.model.trust_remote_code
        config = for_training(read_config(folder, trusted), spec.model)
        return load_mapped(
            folder, config, dtype, trusted, towers=False, head=head_of(spec).predicts_tokens, media=spec.model.media
        )

    return load


def copies_reference(spec: Spec) -> bool:
    """Whether the reference is a second model, rather than the same frozen weights under another adapter."""
    return spec.needs_reference and bool(spec.frozen_model or spec.method == "full" or spec.lora.also_train)


def _train_all_weights(model: Any, spec: Spec) -> None:
    """Those of the language model and of any trained towers, or as many as `model.train_only` names."""
    reached = set(reached_modules(model, spec.model.trained_towers).values())
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(module in reached and parameter.is_floating_point())
    if spec.model.train_only:
        train_only(model, spec.model.train_only)


def build_language_model(
    spec: Spec,
    load: Loader,
    vocabulary: int,
    packed: bool,
    chunked: bool,
    weights: bool,
    classes: Sequence[str] = (),
    policy_only: bool = False,
) -> LanguageModel:
    """With `weights` off, no values are read: the planner needs only shapes."""
    head = head_of(spec)
    adapter = StartingAdapter(spec) if spec.model.adapter else None
    own_rows: list[int] = []

    def loaded(name: str, revision: str | None, rows: int | None) -> Any:
        model = load(name, revision)
        own_rows.append(vocabulary_size(model))
        resize_vocabulary(model, max(rows or vocabulary_size(model), vocabulary))
        if spec.lora.experts != "stock":
            experts.take_over(model)
        return model

    def starting_point(with_adapters: bool, with_reference: bool) -> Any:
        model = loaded(spec.model.name or "", spec.model.revision, adapter.vocabulary_size if adapter else None)
        if with_adapters and spec.lora.untie_head and has_tied_head(model):
            untie_head(model)
        head.build(model, classes, Path(model.name_or_path) if weights else None)
        if with_adapters:
            adapters.add_adapters(model, spec.lora, with_reference, spec.model.trained_towers)
            call_projections(model)
            if adapter and weights:
                adapter.fill(model, [adapters.TRAINED, adapters.REFERENCE] if with_reference else [adapters.TRAINED])
        if spec.lora.experts != "stock":
            hold_frozen_ones_in_fp32(model)
        if not with_adapters:
            _train_all_weights(model, spec)
        return model

    shares_base = spec.needs_reference and not copies_reference(spec)
    policy = starting_point(with_adapters=spec.method != "full", with_reference=shares_base and bool(adapter))
    reference = None
    if copies_reference(spec) and not policy_only:
        if spec.frozen_model:
            # Two models may pad one tokenizer differently. That matters only where they are compared row by row.
            rows = vocabulary_size(policy) if spec.chosen_objective.compares_distributions else None
            reference = loaded(spec.frozen_model, None, rows)
        else:
            reference = starting_point(with_adapters=bool(adapter), with_reference=False)
        reference.requires_grad_(False)
    model = LanguageModel(policy, reference, packed, chunked and head.predicts_tokens, spec.model.router_loss)
    model.adapted, model.common_words = adapters.lora_layers(policy), min(own_rows)
    if spec.model.media:
        model.towers = {module for each in (policy, reference) if each for module in tower_modules(each)}
    return model
