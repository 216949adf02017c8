"""The built-in task: fine-tuning a causal language model."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from launcher.data.corpus import Corpus
from launcher.data.tokens import Example, Labelled, Tokens
from launcher.errors import Refusal
from launcher.models import experts, hub
from launcher.models.config import for_training, read_config
from launcher.models.exact import hold_frozen_ones_in_fp32
from launcher.models.load import load_mapped
from launcher.models.partial import train_only
from launcher.models.scores import SCORE, add_score_head
from launcher.models.stored import stored_tensors
from launcher.models.tiles import find_mlps
from launcher.models.towers import is_multimodal, language_modules
from launcher.models.vocabulary import has_tied_head, resize_vocabulary, untie_head, vocabulary_size
from launcher.objectives import Objective
from launcher.spec.schema import Spec
from launcher.tasks import fused
from launcher.tasks.context import Context
from launcher.tasks.language_model import EXPERT_LOADS, Batch, LanguageModel, collate
from launcher.tasks.mixers import call_projections, find_mixers
from launcher.tasks.protocol import Measure, Split, Task

Loader = Callable[[str, str | None], Any]
"""From a model's name and revision to the model."""


def mapped_loader(spec: Spec, dtype: torch.dtype) -> Loader:
    def load(name: str, revision: str | None) -> Any:
        folder, trusted = hub.snapshot(name, revision, weights=True), spec.model.trust_remote_code
        return load_mapped(
            folder,
            for_training(read_config(folder, trusted), spec.model),
            dtype,
            trusted,
            towers=False,
            head=not spec.chosen_objective.scores,
        )

    return load


def copies_reference(spec: Spec) -> bool:
    """Whether the reference is a second model, rather than the same frozen weights under another adapter."""
    return spec.needs_reference and bool(spec.reference or spec.method == "full" or spec.lora.also_train)


def build_language_model(
    spec: Spec, load: Loader, vocabulary: int, packed: bool, chunked: bool, weights: bool, classes: int = 0
) -> LanguageModel:
    """With `weights` off, the starting adapter's values are not read: the planner needs only shapes."""
    from launcher.models import adapters
    from launcher.models.adapter_files import StartingAdapter

    adapter = StartingAdapter(spec) if spec.model.adapter else None

    def loaded(name: str, revision: str | None, rows: int | None) -> Any:
        model = load(name, revision)
        resize_vocabulary(model, max(rows or vocabulary_size(model), vocabulary))
        if spec.lora.experts != "stock":
            experts.take_over(model)
        return model

    def starting_point(with_adapters: bool, with_reference: bool) -> Any:
        model = loaded(spec.model.name or "", spec.model.revision, adapter.vocabulary_size if adapter else None)
        if with_adapters and spec.lora.untie_head and has_tied_head(model):
            untie_head(model)
        if spec.chosen_objective.scores:
            stored = stored_tensors(Path(model.name_or_path), f"{SCORE}.weight") if weights else []
            add_score_head(model, classes or 1, stored)
        if with_adapters:
            adapters.add_adapters(model, spec.lora, with_reference)
            call_projections(model)
            if adapter and weights:
                adapter.fill(model, [adapters.TRAINED, adapters.REFERENCE][: 1 + with_reference])
        if spec.lora.experts != "stock":
            hold_frozen_ones_in_fp32(model)
        if not with_adapters:
            reached = set(language_modules(model).values())
            for module in model.modules():
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(module in reached and parameter.is_floating_point())
            if spec.model.train_only:
                train_only(model, spec.model.train_only)
        return model

    shares_base = spec.needs_reference and not copies_reference(spec)
    policy = starting_point(spec.method != "full", with_reference=shares_base and bool(spec.model.adapter))
    reference = None
    if copies_reference(spec):
        if spec.reference:
            # Two models may pad one tokenizer differently. That matters only where they are compared row by row.
            rows = vocabulary_size(policy) if spec.chosen_objective.compares_distributions else None
            reference = loaded(spec.reference, None, rows)
        else:
            reference = starting_point(bool(adapter), False)
        reference.requires_grad_(False)
    model = LanguageModel(
        policy, reference, packed, chunked and not spec.chosen_objective.scores, spec.model.router_loss
    )
    model.adapted = adapters.lora_layers(policy)
    return model


def micro_batch(objective: Objective, examples: list[Example], packed: bool, label_numbers: dict[str, int]) -> Batch:
    batch = objective.collate(examples, partial(collate, packed=packed))
    if objective.scores:  # a token's score is read at that token, not before it
        batch["positions"] += 1
    if objective.labels:  # a filler has none
        batch["labels"] = torch.tensor(
            [label_numbers[each.label] if isinstance(each, Labelled) else 0 for each in examples]
        )
    return batch


def _use_liger(model: Any) -> None:
    from liger_kernel.transformers import monkey_patch

    # It would only log an unknown architecture.
    if model.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise Refusal(f"Liger has no kernels for {model.config.model_type}.", "Remove speed.liger.")
    # The call that transformers' Trainer makes. The loss stays ours.
    monkey_patch._apply_liger_kernel_to_instance(model, cross_entropy=False, fused_linear_cross_entropy=False)


class Shortcuts(NamedTuple):
    """What the plan has chosen for the passes. None changes the result."""

    packed: bool
    chunked: bool
    flash: bool
    context: int
    fused: tuple[str, ...]


class CausalLM(Task):
    def __init__(self, spec: Spec, corpus: Corpus, dtype: torch.dtype, shortcuts: Shortcuts) -> None:
        self.context: Context | None = None
        self.first_head: Tensor | None = None
        """A score head as the run begins with it."""
        self.spec, self.corpus, self.dtype, self.shortcuts = spec, corpus, dtype, shortcuts
        self.objective, self.pads = spec.chosen_objective, not shortcuts.packed

    def build_model(self) -> nn.Module:
        load = mapped_loader(self.spec, self.dtype)
        model = build_language_model(
            self.spec,
            load,
            self.corpus.vocabulary,
            not self.pads,
            self.shortcuts.chunked,
            weights=True,
            classes=len(self.corpus.classes),
        )
        if self.shortcuts.context > 1:
            model.context = self.context = Context.join(self.shortcuts.context)
        if self.spec.speed.liger:
            _use_liger(model.policy)
        model.fusions = fused.attach(model, self.shortcuts.fused)
        policy = model.policy
        self.first_head = policy.score.weight.detach().clone() if self.objective.scores else None
        # These kinds have weights that only route, that are read past their adapter, or that wait for an image.
        self.may_skip_parameters = bool(
            experts.fused_experts(policy)
            or find_mixers(policy)
            or is_multimodal(policy.config)
            or hasattr(policy.config, "cross_attention_layers")
        )
        return model

    def tokenwise(self, model: LanguageModel) -> Sequence[nn.Module]:
        return find_mlps(model)

    def on_device(self, model: LanguageModel, device: torch.device) -> str | None:
        notices = [model.use_flash(device, self.dtype)] if self.shortcuts.flash else []
        # On a CPU, timings are too noisy to decide by.
        timed = device.type == "cuda" and self.spec.speed.fused == "auto"
        for name, fusion in model.fusions.items():
            if fault := fusion.prove(device, self.dtype, timed):
                notices.append(f"The {name} fusion is left out, because {fault.rstrip('.')}.")
        return " ".join(filter(None, notices)) or None

    def examples(self, split: Split) -> Sequence[Example]:
        return self.corpus.train if split == "train" else self.corpus.eval

    def sizes(self, split: Split) -> Any:
        return (self.corpus.train if split == "train" else self.corpus.eval).sizes()

    def costs(self, split: Split) -> Any:
        return (self.corpus.train if split == "train" else self.corpus.eval).sizes(padded=self.pads)

    def filler(self) -> Example:
        return tuple(Tokens(np.resize(sequence.ids, 2), np.array([False, True])) for sequence in self.corpus.train[0])

    def mixture(self) -> Sequence[tuple[int, float]]:
        return self.corpus.mixture

    def fingerprint(self) -> str:
        return self.corpus.fingerprint()

    def evaluation_fingerprint(self) -> str:
        return self.corpus.eval.fingerprint()

    def collate(self, examples: list[Example]) -> Batch:
        batch = micro_batch(self.objective, examples, not self.pads, self.corpus.label_numbers)
        return self.context.split(batch) if self.context else batch

    def before_passes(self, split: Split, indices: Sequence[int], measure: Measure) -> None:
        def with_sizes(examples: list[Example]) -> dict[str, float]:
            return measure(examples, [sum(len(sequence.ids) for sequence in example) for example in examples])

        self.objective.before_passes(map(self.examples(split).__getitem__, indices), with_sizes)

    def count(self, batch: Batch) -> int:
        return self.objective.count(batch)

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        return model.sums(self.objective, batch)

    def metrics(self, means: dict[str, Any]) -> dict[str, float]:
        loads = means.pop(EXPERT_LOADS, None)
        return means if loads is None else means | experts.balance(loads)
