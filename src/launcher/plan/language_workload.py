"""The workload of the built-in task, from a model's config and, where it is prepared, the data."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from launcher.data.count import rows_at_hand
from launcher.data.schema import DataFacts
from launcher.data.tokens import Tokens
from launcher.errors import Refusal
from launcher.models.adapter_files import CHANGES_FILE
from launcher.models.adapters import matches
from launcher.models.blocks import find_blocks
from launcher.models.config import find_config, for_training, random_settings
from launcher.models.experts import fused_experts
from launcher.models.load import build, empty_model, has_whole_class
from launcher.models.place import DTYPES
from launcher.models.prequantized import stored_format
from launcher.models.quantize import FORMATS
from launcher.models.scores import as_classifier
from launcher.models.tiles import find_mlps
from launcher.models.towers import drop_towers, is_multimodal
from launcher.models.vocabulary import embedding_names
from launcher.plan.chosen_layers import by_full_names
from launcher.plan.estimate.memory import EXCERPT_TOKENS, EXCERPTS, PROCESS_BYTES, SHARD_BYTES
from launcher.plan.lengths import length_warnings, unscaled_length
from launcher.plan.skeleton import make_fake, thin_out
from launcher.plan.workload import Facts, Pass, Workload
from launcher.spec.schema import Precision, Spec
from launcher.tasks import fused
from launcher.tasks.attention import head_sizes
from launcher.tasks.causal_lm import build_language_model, micro_batch
from launcher.tasks.context import Context
from launcher.tasks.mixers import find_mixers, missing_kernels
from launcher.tasks.probe import probe
from launcher.tasks.rotary import find_length_dependent
from launcher.units import size

_LARGEST_FLASH_HEAD = 256


def _shortcut(key: str, wanted: str | bool, fault: str | None, benefit: str) -> tuple[bool, str]:
    if wanted is True and fault:
        raise Refusal(f"{key}=true would change the result: {fault}.", f"Use {key}=auto.")
    if wanted is False:
        return False, "as asked"
    return fault is None, fault or f"{benefit}; checked against the model's own forward pass"


class _TracedContext(Context):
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


def language_facts(spec: Spec, data: DataFacts | None) -> Facts:
    trusted = spec.model.trust_remote_code
    config, is_own = find_config(spec.model.name or "", spec.model.revision, trusted)
    configs = {spec.model.name: for_training(config, spec.model)}
    if spec.reference:
        configs.setdefault(spec.reference, for_training(find_config(spec.reference, None, trusted)[0], spec.model))
    if spec.model.router_loss and not hasattr(config.get_text_config(), "router_aux_loss_coef"):
        raise Refusal(f"model.router_loss is set, and {config.model_type} has no router with a balancing loss.")

    with torch.device("meta"):
        empty = build(configs[spec.model.name], torch.float32, trusted)
        if spec.model.config:
            _check_weights_still_fit(build(config, torch.float32, trusted), empty)
    if spec.chosen_objective.scores:
        as_classifier(empty, {}, trusted)
        if spec.model.router_loss:
            raise Refusal("model.router_loss comes only with the model's own head, and this objective has another.")
    faults = [probe(each, trusted) for each in configs.values()]
    shipped = f"{spec.model.name} has the shape that ships with launch; its config was not fetched."
    return Facts(
        partial(_workload, config, empty, configs, faults, data),
        config.model_type,
        () if is_own else (shipped,),
        None if data else rows_at_hand(spec),
    )


def _workload(
    config: Any,
    empty: Any,
    configs: dict[Any, Any],
    faults: list[Any],
    data: DataFacts | None,
    spec: Spec,
    precision: Precision,
) -> Workload:
    trusted, dtype, objective = spec.model.trust_remote_code, DTYPES[precision], spec.chosen_objective
    data = data and data.model_copy(update={"longest": min(data.longest, spec.data.max_length)})
    packing_fault, loss_fault, context_fault, mlp_fault = (
        next(filter(None, kind), None) for kind in zip(*faults, strict=True)
    )
    if spec.model.router_loss:
        mlp_fault = "the router's balancing loss is taken over a whole micro-batch"
        loss_fault = "the router's balancing loss comes only with the model's own head"
    elif spec.method != "full" and matches(embedding_names(empty)[1], spec.lora.targets):
        loss_fault = "the output head has an adapter"
    packed, packing_reason = _shortcut("memory.packing", spec.memory.packing, packing_fault, "no padding")
    chunked, loss_reason = _shortcut("memory.chunked_loss", spec.memory.chunked_loss, loss_fault, "no full logits")

    longest, sequences = data.longest if data else spec.data.max_length, 2 if objective.pairs else 1
    changed = configs[spec.model.name]
    too_long = length_warnings(spec, config, changed, longest)
    vocabulary = data.vocabulary if data else config.get_text_config().vocab_size + len(spec.model.new_tokens)

    classes = max(len(data.classes if data else objective.named_classes), 2) if objective.labels == "class" else 0

    thinned_spec, chosen = by_full_names(spec, empty)

    def build_fake(mode: Any) -> nn.Module:
        def load(name: str, revision: str | None) -> Any:
            text = configs[name].get_text_config()
            text.vocab_size = max(text.vocab_size, vocabulary)
            model = build(configs[name], dtype, trusted)
            drop_towers(model)
            thin_out(model, chosen)
            return model

        with torch.device("meta"):
            model = build_language_model(
                thinned_spec, load, vocabulary, packed, chunked, weights=False, classes=classes
            )
        model.fusions = fused.attach(model)
        with mode:
            make_fake(model)
        return model

    def worst_batch(model: Any, wanted: Pass, longest_example: int) -> Any:
        each = longest_example // sequences
        whole, rest = divmod(max(wanted.tokens * wanted.context // sequences, each), each)
        lengths = [each] * whole + ([rest] if packed and rest > 1 else [])
        marks = [np.arange(length) > (length - 2 if objective.scores else 0) for length in lengths]
        examples = [(Tokens(np.zeros(len(trained), np.int32), trained),) * sequences for trained in marks]
        batch = micro_batch(objective, examples, packed, {})
        model.flash_sizes = [
            size for size in head_sizes([model.policy]) if wanted.flash and size <= _LARGEST_FLASH_HEAD
        ]
        for name, fusion in model.fusions.items():
            fusion.on = name in wanted.fused
        model.context = _TracedContext(wanted.context, 0) if wanted.context > 1 else None
        return model.context.split(batch) if model.context else batch

    workload = Workload(
        name=spec.model.name or "",
        method=spec.method,
        precision=precision,
        build=build_fake,
        loss=lambda model, batch: model.sums(objective, batch),
        worst_batch=worst_batch,
        longest=longest * sequences,
        data=data,
        tokenwise=find_mlps,
        is_language_model=True,
        width=getattr(changed.get_text_config(), "hidden_size", 0),
        heads=_fewest_heads(changed),
        is_recurrent=bool(find_mixers(empty)),
        context_fault=context_fault or (None if packed else "it splits joined examples, and memory.packing is off"),
        mlp_fault=mlp_fault,
        warnings=too_long,
        packing=packed,
        chunked_loss=chunked,
        reasons={"packing": packing_reason} | ({} if objective.scores else {"chunked_loss": loss_reason}),
    )
    _note_model(workload, spec, config, empty)
    _size_result(workload, spec, config, empty)
    if data is None:
        workload.assumptions.append(f"The data was not read: every example is taken to have {longest:,} tokens.")
    if spec.model.dropout and random_settings(config):
        workload.variations.append("the model's dropout")
    if find_length_dependent(empty) and longest > unscaled_length(changed):
        workload.variations.append("RoPE's frequencies, which follow each micro-batch's longest example")
    if spec.model.config and spec.method != "full":
        workload.assumptions.append(
            f"An adapter holds no config. `launch export` applies model.config; for peft it is in model/{CHANGES_FILE}."
        )
    if spec.model.router_loss:
        workload.variations.append("the router's balancing loss, which is taken for each micro-batch")
    return workload


def _size_result(workload: Workload, spec: Spec, config: Any, model: Any) -> None:
    width, sizes = DTYPES[workload.precision].itemsize, {name: each.numel() for name, each in model.named_parameters()}
    fused = sum(each.numel() for experts in fused_experts(model).values() for each in experts.parameters())
    # The proof has a process of its own, which holds its logits in parts and whole.
    workload.writing_bytes = PROCESS_BYTES + 2 * width * EXCERPTS * EXCERPT_TOKENS * config.get_text_config().vocab_size
    if spec.method == "full":
        workload.result_bytes = empty_model(config, spec.model.trust_remote_code, whole=True).num_parameters() * width
        # A weight comes from the checkpoint in fp32, and its cast joins a shard.
        writing = (4 + width) * max(sizes.values()) + min(workload.result_bytes, SHARD_BYTES)
        workload.writing_bytes = max(workload.writing_bytes, writing)
        workload.proof_bytes = fused * width
    elif spec.method in FORMATS and not stored_format(config):
        workload.proof_bytes = fused * width + (sum(sizes.values()) - fused) * FORMATS[spec.method].bits // 8
    else:
        is_cast = stored_format(config) or config.dtype != DTYPES[workload.precision]
        workload.proof_bytes = (sum(sizes.values()) if is_cast else fused) * width


def _note_model(workload: Workload, spec: Spec, config: Any, model: Any) -> None:
    """What the planner and the user need to know of how this kind of model is loaded and run."""
    experts = [each for name, each in model.named_parameters() if each.ndim == 3 and "expert" in name]
    if stored := stored_format(config):
        held = {"qlora": "NF4", "lora_int8": "8 bits"}.get(
            spec.method, f"{workload.precision}, which takes more memory than method=qlora"
        )
        workload.assumptions.append(
            f"The weights are stored in {stored}. Each block is converted as it loads, and held in {held}."
        )
    if experts or stored:
        # A tensor is stacked from its parts and then joined, or passes through fp32.
        largest = max(each.numel() for block in find_blocks(model).values() for each in block.parameters())
        workload.converted_bytes = largest * (10 if stored else 3 * getattr(config.dtype, "itemsize", 2))
    if experts and spec.method != "full":
        if spec.method != "lora" and (spec.lora.experts == "stock" or not fused_experts(model)):
            why = (
                "lora.experts=stock"
                if fused_experts(model)
                else "they do not follow transformers' interface for experts"
            )
            workload.warnings.append(
                f"The experts' {size(2 * sum(each.numel() for each in experts))} are not quantised: {why}."
            )
        elif spec.lora.experts is False and fused_experts(model):
            workload.assumptions.append("The experts are frozen. lora.experts=true adapts them too.")
    if is_multimodal(config) and has_whole_class(config):
        workload.assumptions.append("Only the language model is loaded. An export has the towers too, unchanged.")
    if packages := missing_kernels(model):
        workload.gpu_warnings.append(
            f"The model's recurrent or convolutional layers run in plain PyTorch, which is much slower. "
            f"For their kernels: pip install --no-build-isolation {' '.join(packages)}"
        )
