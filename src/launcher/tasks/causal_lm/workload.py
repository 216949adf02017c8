"""The workload of the built-in task, from a model's config and, where it is prepared, the data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from launcher.data.batch import Batch, collate
from launcher.data.count import rows_at_hand
from launcher.data.encode import Encoder
from launcher.data.examples import Example, Tokens
from launcher.data.formats import row_format_of
from launcher.data.media.collating import MediaCollator
from launcher.data.media.processing import Processing
from launcher.data.schema import DataFacts
from launcher.errors import Refusal
from launcher.kernels.attention import head_sizes
from launcher.kernels.fused import FUSIONS
from launcher.kernels.mixers import find_mixers
from launcher.kernels.rotary import find_length_dependent
from launcher.models.adapter_files import CHANGES_FILE
from launcher.models.adapters import matches
from launcher.models.blocks import find_blocks
from launcher.models.config import find_config, for_training, random_settings
from launcher.models.experts import can_be_spread, fused_experts
from launcher.models.heads import head_of
from launcher.models.loading.load import build
from launcher.models.quantize import FORMATS
from launcher.models.stored_formats import kept_format, quantized_apart
from launcher.models.tokenizer import load_tokenizer
from launcher.models.towers import drop_towers, media_of
from launcher.models.vocabulary import embedding_names
from launcher.parallel.context import ContextGroup
from launcher.plan.estimate.sampling import SamplingLoad
from launcher.plan.skeleton import thin_out, traced_format
from launcher.plan.workload import Facts, Pass, Workload
from launcher.spec.schema import Precision, Spec
from launcher.tasks.causal_lm.build import build_language_model
from launcher.tasks.causal_lm.chosen_layers import by_full_names
from launcher.tasks.causal_lm.footprint import note_loading, size_result
from launcher.tasks.causal_lm.lengths import length_warnings, unscaled_length
from launcher.tasks.causal_lm.media_load import as_processed_by, image_limits, with_media
from launcher.tasks.causal_lm.media_probe import probe_media
from launcher.tasks.causal_lm.model import LanguageModel
from launcher.tasks.causal_lm.probe import Faults, probe
from launcher.tasks.causal_lm.sampling_load import SamplingFaults, describe_sampling, probe_sampling
from launcher.tasks.causal_lm.task import micro_batch
from launcher.transforms.base import Settings
from launcher.transforms.fp8 import fp8_layers
from launcher.transforms.tiling import find_mlps

_LARGEST_FLASH_HEAD = 256
_SMALLER_METHODS = {"full": ("lora", "qlora"), "lora": ("qlora",), "lora_int8": ("qlora",)}


class _Architecture(NamedTuple):
    """What is found out about the model once, for all the variants of a recipe that the planner tries."""

    config: Any
    """The model's own."""
    configs: dict[Any, Any]
    """As training changes them: the model's and any reference's, by name."""
    empty: Any
    faults: Faults
    sampling_faults: SamplingFaults | None
    lockstep_fault: str | None
    image_limit: int | None
    """The `data.max_image_tokens` that the data was prepared with."""


def _shortcut(key: str, wanted: str | bool, fault: str | None, benefit: str) -> tuple[bool, str]:
    if wanted is True and fault:
        raise Refusal(f"{key}=true would change the result: {fault}.", f"Use {key}=auto.")
    if wanted is False:
        return False, "as asked"
    return fault is None, fault or f"{benefit}; checked against the model's own forward pass"


class _TracedContext(ContextGroup):
    """Its collectives only allocate."""

    def all_to_all(self, sent: Tensor) -> Tensor:
        return torch.empty_like(sent)

    def all_reduce(self, own: Tensor) -> Tensor:
        return own.clone()


def _check_weights_still_fit(own: Any, changed: Any) -> None:
    shapes = {name: each.shape for name, each in own.named_parameters(remove_duplicate=False)}
    for name, parameter in changed.named_parameters(remove_duplicate=False):
        if shapes.get(name) != parameter.shape:
            raise Refusal(f"model.config would need other weights for {name} than the model has.")


def _fewest_heads(config: Any) -> int:
    """Some configs give single layers settings of their own."""
    text = config.get_text_config()
    layers = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
    return min(int(np.min(getattr(layer, "num_attention_heads", None) or 0)) for layer in layers)


def _check_towers(spec: Spec, config: Any) -> None:
    if lacking := [kind for kind in spec.model.media if kind not in media_of(config)]:
        raise Refusal(
            f"model.media has {lacking[0]}, and {spec.model.name} has no such tower.", "Unset it: ~model.media"
        )
    if spec.model.train_towers and not spec.model.media:
        problem = "model.train_towers is set, and no row is known to have an image or a recording."
        raise Refusal(problem, "Unset it: ~model.train_towers")


def language_facts(spec: Spec, data: DataFacts | None) -> Facts:
    trusted = spec.model.trust_remote_code
    config, is_own = find_config(spec.model.name or "", spec.model.revision, trusted)
    configs = {spec.model.name: for_training(config, spec.model)}
    if spec.frozen_model:
        configs.setdefault(
            spec.frozen_model, for_training(find_config(spec.frozen_model, None, trusted)[0], spec.model)
        )
    if other := next((name for name, each in configs.items() if each.is_encoder_decoder), None):
        raise Refusal(f"{other} is a sequence-to-sequence model, and this needs a causal language model.")
    if spec.model.router_loss and not hasattr(config.get_text_config(), "router_aux_loss_coef"):
        raise Refusal(f"model.router_loss is set, and {config.model_type} has no router with a balancing loss.")
    _check_towers(spec, config)

    with torch.device("meta"):
        empty = build(configs[spec.model.name], torch.float32, trusted, whole=bool(spec.model.media))
        if spec.model.config:
            _check_weights_still_fit(build(config, torch.float32, trusted, whole=bool(spec.model.media)), empty)
    head_of(spec).check(empty)
    probed = [probe(each, trusted) for each in configs.values()]
    of_media = None
    if spec.model.media:
        probed.append(Faults(None, None, "an image's or a recording's tokens must be on one device", None))
    if spec.model.media and (data or is_own):  # a shipped shape has no processor
        encoder = Encoder(load_tokenizer(spec.model), spec)
        of_media = probe_media(encoder, configs[spec.model.name], empty)
        probed.append(Faults(of_media.packing, of_media.chunked_loss, None, None))
    # A shortcut is taken only where it suits both the model and its reference.
    faults = Faults(*(next(filter(None, of_one_kind), None) for of_one_kind in zip(*probed, strict=True)))
    shipped = f"{spec.model.name} has the shape that ships with launch; its config was not fetched."
    sampling_faults = None
    if spec.chosen_objective.sampling and spec.model.media:
        sampling_faults = SamplingFaults(None, of_media.sharing if of_media else None)
    elif spec.chosen_objective.sampling:
        sampling_faults = probe_sampling(spec, configs[spec.model.name])
    lockstep_fault = of_media.lockstep if of_media else None
    architecture = _Architecture(
        config, configs, empty, faults, sampling_faults, lockstep_fault, spec.data.max_image_tokens
    )
    return Facts(
        partial(LanguageWorkload, architecture, data),
        config.model_type,
        () if is_own else (shipped,),
        None if data else rows_at_hand(spec),
    )


class LanguageWorkload(Workload):
    """One block of each kind stands for all that are like it, and made-up sequences for the data."""

    sizes_are_tokens = True

    def __init__(self, architecture: _Architecture, data: DataFacts | None, spec: Spec, precision: Precision) -> None:
        self.processing = Processing(spec) if data and data.media_survey.counts else None
        if data and self.processing and spec.data.max_image_tokens != architecture.image_limit:
            data = as_processed_by(self.processing, data)
        data = data and data.model_copy(update={"longest": min(data.longest, spec.data.max_length)})
        super().__init__(spec.model.name or "", spec, precision, data)
        self.architecture = architecture
        self.objective, self.row_format, self.head = spec.chosen_objective, row_format_of(spec), head_of(spec)
        self._choose_shortcuts()

        config, changed, empty = architecture.config, architecture.configs[self.name], architecture.empty
        length = data.longest if data else spec.data.max_length
        if sampling := self.objective.sampling:
            # An environment may add to a prompt, up to the limit.
            length = (spec.data.max_length if spec.get("rl.environment") else length) + sampling.max_tokens
            self.sampled_tokens = sampling.max_tokens
        self.longest = length * self.row_format.sequences
        # A shorter limit would lose the rows that have images, so a refusal offers smaller images.
        self.sequences = None if self.processing else self.row_format.sequences
        self.lockstep_fault, self.needs_values = architecture.lockstep_fault, bool(self.processing)
        self.width, self.heads = getattr(changed.get_text_config(), "hidden_size", 0), _fewest_heads(changed)
        self.is_recurrent = bool(find_mixers(empty))
        self.smaller_methods = _SMALLER_METHODS.get(spec.method, ())
        self.warnings += length_warnings(spec, config, changed, length)
        self.thinned_spec, self.chosen_layers = by_full_names(spec, empty)
        self.kept_format = kept_format(spec, config)
        note_loading(self, spec, config, empty)
        size_result(self, spec, config, empty)

        if data is None:
            self.assumptions.append(f"The data was not read: every example is taken to have {length:,} tokens.")
        if data is None and spec.model.media:
            self.assumptions.append("The towers' weights are counted. What they take to run depends on the data.")
        if sampling:
            self.assumptions.append(f"Every rollout runs to rl.max_tokens={sampling.max_tokens:,}.")
        if spec.model.config and spec.method != "full":
            self.assumptions.append(
                "An adapter holds no config. `launch export` applies model.config; "
                f"for peft it is in model/{CHANGES_FILE}."
            )
        if spec.model.dropout and random_settings(config):
            self.variations.append("the model's dropout")
        if find_length_dependent(empty) and length > unscaled_length(changed):
            self.variations.append("RoPE's frequencies, which follow each micro-batch's longest example")
        if spec.model.router_loss:
            self.variations.append("the router's balancing loss, which is taken for each micro-batch")

    def _choose_shortcuts(self) -> None:
        """Packing, the chunked loss, context parallelism and tiling: each only where it leaves the result alone."""
        spec, faults = self.spec, self.architecture.faults
        loss_fault, self.mlp_fault = faults.chunked_loss, faults.tiling
        if spec.model.router_loss:
            self.mlp_fault = "the router's balancing loss is taken over a whole micro-batch"
            loss_fault = "the router's balancing loss comes only with the model's own head"
        elif spec.method != "full" and matches(embedding_names(self.architecture.empty)[1], spec.lora.targets):
            loss_fault = "the output head has an adapter"
        memory = spec.memory
        self.packing, self.reasons["packing"] = _shortcut(
            "memory.packing", memory.packing, faults.packing, "no padding"
        )
        self.chunked_loss, reason = _shortcut("memory.chunked_loss", memory.chunked_loss, loss_fault, "no full logits")
        if self.head.predicts_tokens:
            self.reasons["chunked_loss"] = reason
        unpacked = None if self.packing else "it splits packed sequences, and memory.packing is off"
        self.context_fault = faults.context or unpacked
        if layers := fused_experts(self.architecture.empty):
            reasons = {
                "quantised experts are not split": {spec.method, self.objective.reference_method} & FORMATS.keys(),
                "lora.experts=stock runs them in transformers' own code": spec.lora.experts == "stock",
                "the optimizer gathers whole matrices": spec.train.chosen_optimizer.matrix_moments,
                "they share some of their weights": not all(map(can_be_spread, layers.values())),
            }
            self.expert_fault = next((reason for reason, applies in reasons.items() if applies), None)

    def build(self) -> nn.Module:
        spec, data = self.spec, self.data
        own_vocabulary = self.architecture.config.get_text_config().vocab_size
        vocabulary = data.vocabulary if data else own_vocabulary + len(spec.model.new_tokens)

        def load(name: str, revision: str | None) -> Any:
            config = self.architecture.configs[name]
            text = config.get_text_config()
            text.vocab_size = max(text.vocab_size, vocabulary)
            model = build(config, self.dtype, spec.model.trust_remote_code, whole=bool(spec.model.media))
            drop_towers(model, kept=spec.model.media)
            thin_out(model, self.chosen_layers, with_towers=bool(spec.model.media))
            return model

        classes = data.classes if data else self.row_format.classes
        with torch.device("meta"):
            return build_language_model(
                self.thinned_spec, load, vocabulary, self.packing, self.chunked_loss, weights=False, classes=classes
            )

    def transform_settings(self) -> Settings:
        """Every fusion is attached, and each trace switches on those of its own layout."""
        apart = {name: traced_format(kind) for name, kind in quantized_apart(self.spec).items()}
        return replace(super().transform_settings(), fused=[kind.name for kind in FUSIONS], quantized_apart=apart)

    def sampling(self, device_type: str) -> SamplingLoad | None:
        faults, config = self.architecture.sampling_faults, self.architecture.config
        return faults and describe_sampling(self, config, faults, device_type)

    @property
    def frozen_model_bytes(self) -> int | None:
        if not self.spec.teacher:
            return None
        return sum(unit.frozen_bytes + unit.unsharded_bytes for unit in self.units_of("reference"))

    @property
    def fusions(self) -> Sequence[str]:
        return list(cast(LanguageModel, self.model).fusions)

    @property
    def has_fp8_layers(self) -> bool:
        return any(next(fp8_layers(block), None) for block in find_blocks(self.architecture.empty).values())

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        return model.sums(self.objective, batch)

    def worst_batch(self, wanted: Pass) -> Batch:
        """As many of the longest example as fit, and in a pack a shorter one that fills the rest."""
        length = self.longest // self.row_format.sequences
        room = max(wanted.tokens * wanted.context // self.row_format.sequences, length)
        count, rest = divmod(room, length)
        lengths = [length] * count + ([rest] if self.packing and rest > 1 else [])
        examples = [self.row_format.worst_case(self.head.fullest_mask(each)) for each in lengths]
        examples, lay_out = self._with_media(examples, wanted)
        batch = micro_batch(self.objective, self.row_format, self.head, examples, lay_out)

        model = cast(LanguageModel, self.model)
        model.flash_sizes = [
            each for each in head_sizes([model.policy]) if wanted.flash and each <= _LARGEST_FLASH_HEAD
        ]
        for name, fusion in model.fusions.items():
            fusion.on = name in wanted.fused
        model.context = _TracedContext(wanted.context, 0) if wanted.context > 1 else None
        return model.context.split(batch) if model.context else batch

    def _with_media(self, examples: list[Example], wanted: Pass) -> tuple[list[Example], Callable[..., Batch]]:
        if not (self.processing and self.data):
            return examples, partial(collate, packed=self.packing)
        collator, survey = MediaCollator(self.processing, self.architecture.empty, self.packing), self.data.media_survey
        sampling = self.objective.sampling
        most = (self.spec.train.global_batch_size or self.data.examples) * self.row_format.sequences
        examples = with_media(examples, collator, survey, most * (sampling.group_size if sampling else 1))

        def lay_out(sequences: Sequence[Tokens]) -> Batch:
            """A micro-batch that is full of text has the idle sequence on top."""
            idle = [collator.sequence_of(list(collator.processing.smallest.values()))] if wanted.in_lockstep else []
            batch = collator([*sequences, *idle])
            batch["target_counts"] = batch["target_counts"][: len(sequences)]
            self.input_bytes = max(self.input_bytes, sum(each.nbytes for each in batch["inputs"].values()))
            return batch

        return examples, lay_out

    def smaller_inputs(self) -> Iterator[dict[str, Any]]:
        return image_limits(self.data.media_survey) if self.data else iter(())

    def tokenwise(self) -> Sequence[nn.Module]:
        return find_mlps(self.model)

    @cached_property
    def tiling_fault(self) -> str | None:
        return self.mlp_fault or (None if self.tokenwise() else "the model's blocks have no MLP of their own")

    def activation_advice(self) -> Iterator[str]:
        if self.sampled_tokens:
            yield f"Each rollout has its prompt and up to rl.max_tokens={self.sampled_tokens:,} more."
        if self.context_fault:
            yield f"parallel.context cannot split this model's sequences: {self.context_fault}."
