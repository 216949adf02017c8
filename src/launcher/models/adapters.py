"""LoRA and DoRA, through peft."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn

from launcher.compat.peft import activate, use_lean_forward
from launcher.errors import Refusal, first_line
from launcher.models import llama4
from launcher.models.classifiers import SCORE
from launcher.models.experts import fused_experts, is_taken_over, weight_names
from launcher.models.forward import replace_forward
from launcher.models.quantize import is_linear, is_transposed
from launcher.models.towers import language_modules, reached_modules, text_name
from launcher.spec.schema import Lora

TRAINED, REFERENCE = "default", "reference"
_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
_NO_OUT_PROJ = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")  # peft refuses it in these


def matches(name: str, wanted: Sequence[str]) -> bool:
    """By its last parts, or by a regular expression for the whole of it."""
    patterns = [each for each in wanted if each.startswith("^")]
    is_named = any(name == each or name.endswith("." + each) for each in wanted)
    return is_named or any(re.fullmatch(each, name) or re.fullmatch(each, text_name(name)) for each in patterns)


def refuse_unmatched(key: str, wanted: Sequence[str], names: Sequence[str]) -> None:
    for each in wanted:
        if not any(matches(name, [each]) for name in names):
            leaves = dict.fromkeys(leaf for name in names if not (leaf := name.rpartition(".")[2]).isdigit())
            raise Refusal(f"{key} names {each!r}, and the model has no such layer.", f"It has: {', '.join(leaves)}.")


def fully_trained(model: nn.Module, lora: Lora, towers: Collection[str] = ()) -> list[str]:
    """Modules of `lora.also_train` and a score head, with any that share their weights."""
    modules = {name: module for name, module in reached_modules(model, towers).items() if list(module.parameters())}
    refuse_unmatched("lora.also_train", lora.also_train, [name for name in modules if name])
    named = [name for name in modules if matches(name, lora.also_train) or name == SCORE]
    shared = {id(parameter) for name in named for parameter in modules[name].parameters(recurse=False)}
    tied = [name for name, module in modules.items() if shared & set(map(id, module.parameters(recurse=False)))]
    return list(dict.fromkeys(named + tied))


def peft_config(model: Any, lora: Lora, by_full_names: bool = False, towers: Collection[str] = ()) -> Any:
    """Settings that stock peft turns into the same layers.

    `by_full_names` makes peft refuse a class that names them otherwise. It would only warn, and run the bare base.
    `towers` are the media whose towers are adapted too.
    """
    whole = fully_trained(model, lora, towers)
    linear = {name: module for name, module in reached_modules(model, towers).items() if is_linear(module)}
    wanted = [target for target in lora.targets if target != "all-linear"]
    # peft knows fused experts by the names that their layers had when each was a module.
    by_name = lora.experts == "by_name" and bool(fused_experts(model))
    of_experts = [each for each in wanted if each in _EXPERT_LAYERS] if by_name else []
    refuse_unmatched("lora.targets", [each for each in wanted if each not in of_experts], list(linear))
    expert_weights = _expert_weights(model, lora) if lora.experts is True else None
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    barred = ["out_proj"] if getattr(getattr(model, "config", None), "model_type", None) in _NO_OUT_PROJ else []
    targets = [
        name
        for name, module in linear.items()
        if matches(name, wanted) or ("all-linear" in lora.targets and module is not head and not matches(name, barred))
        if not any(name == inner or name.startswith(inner + ".") for inner in whole)
    ]
    if not targets and not expert_weights and not of_experts:
        raise Refusal("lora.targets leaves no linear layer to adapt.", "Name some, or use method=full.")
    of_text = language_modules(model).keys()
    if towers and {*targets, *whole} <= of_text:
        names = dict.fromkeys(name.rpartition(".")[2] for name in linear if name not in of_text)
        raise Refusal(
            "model.train_towers is set, and lora.targets names no layer of a tower.", f"They have: {', '.join(names)}."
        )
    leaves = sorted({name.rpartition(".")[2] for name in targets})
    exact = sum(matches(name, leaves) for name, _ in model.named_modules()) == len(targets)
    if lora.experts not in ("stock", "by_name") and fused_experts(model):
        # peft would take some bare names to mean the experts too.
        exact &= not any(re.search("gate|up|down|w[123]", leaf) for leaf in leaves)
    return LoraConfig(
        r=lora.r,
        lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        lora_dropout=lora.dropout,
        use_dora=lora.dora,
        use_rslora=lora.rslora,
        target_modules=list(dict.fromkeys([*(leaves if exact and not by_full_names else targets), *of_experts])),
        target_parameters=expert_weights,
        fan_in_fan_out=any(is_transposed(linear[name]) for name in targets[:1]),
    )


def _expert_weights(model: nn.Module, lora: Lora) -> list[str]:
    names = [f"{name}.{weight}" for name, experts in fused_experts(model).items() for weight in weight_names(experts)]
    if not names:
        raise Refusal("lora.experts is set, and the model has no fused experts.", "lora.targets covers linear layers.")
    if any(llama4.mixtures(model)):
        raise Refusal(
            "peft takes Llama 4's experts for their transposes, so their adapters would not load.",
            "Unset lora.experts.",
        )
    if lora.dora or lora.dropout:
        raise Refusal("peft cannot load adapters on experts with DoRA or dropout.", "Unset lora.dora and lora.dropout.")
    return sorted({".".join(name.split(".")[-2:]) for name in names})


def add_adapters(model: nn.Module, lora: Lora, with_reference: bool = False, towers: Collection[str] = ()) -> None:
    """Freeze the model and add the trained adapter, and a frozen one to hold the starting point if asked."""
    whole = [
        parameter for name in fully_trained(model, lora, towers) for parameter in model.get_submodule(name).parameters()
    ]
    ours = set(filter(is_taken_over, fused_experts(model).values()))
    configs = {name: peft_config(model, lora, towers=towers) for name in [TRAINED, REFERENCE][: 1 + with_reference]}
    with warnings.catch_warnings(action="ignore"):
        for name, config in configs.items():
            try:
                inject_adapter_in_model(config, model, adapter_name=name)
            except ValueError as error:
                raise Refusal(f"peft cannot adapt lora.targets: {first_line(error)}") from None
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name and f".{TRAINED}." in name)
    for parameter in whole:
        parameter.requires_grad_(True)
    layers = lora_layers(model)
    activate(layers, TRAINED)
    for layer in layers:
        use_lean_forward(layer, configs)
        if layer.get_base_layer() in ours:
            # The experts apply the adapter themselves, so peft's layer only holds its weights.
            vars(layer.get_base_layer()).setdefault("adapters", {})[layer.parameter_name] = layer
            replace_forward(layer, layer.base_layer.__call__)


def lora_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


@torch.no_grad()
def reset_magnitudes(module: nn.Module, owned: list[nn.Parameter]) -> None:
    """DoRA starts as the identity only if its magnitudes are those of the weights as placed and quantised."""
    wanted = set(map(id, owned))
    for layer in lora_layers(module):
        if TRAINED in layer.lora_magnitude_vector and id(layer.lora_magnitude_vector[TRAINED].weight) in wanted:
            weight = layer.get_base_layer().weight
            norms = torch.linalg.vector_norm(weight, dim=0 if layer.fan_in_fan_out else 1, dtype=torch.float32)
            layer.lora_magnitude_vector[TRAINED].weight.copy_(norms)


@contextmanager
def as_reference(layers: Sequence[Any]) -> Iterator[None]:
    """Run with the starting adapter, or with none."""
    activate(layers, REFERENCE)
    try:
        yield
    finally:
        activate(layers, TRAINED)
