"""The weights of a run's model at a checkpoint, worked out one at a time so that no more than a few are in RAM."""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from launcher.errors import Refusal
from launcher.models.adapter_files import without_wrappers
from launcher.models.adapters import TRAINED
from launcher.models.classifiers import SCORE
from launcher.models.experts import take_over
from launcher.models.fp32_weights import exact_names
from launcher.models.loading.deferred import Stored, sources_of, value_of
from launcher.models.loading.load import build
from launcher.models.loading.prequantized import dequantised
from launcher.models.loading.read_ahead import read_now
from launcher.models.loading.stored import mapped_tensors, sources_for
from launcher.models.quantize import as_quantized
from launcher.models.vocabulary import embedding_names, has_tied_head, untie_head, vocabulary_size, with_rows
from launcher.results.blueprint import Blueprint
from launcher.results.rounding import stochastically_rounded
from launcher.results.weights import SavedTensors, tied_names

_POLICY = "weights.policy."


def read(stored: Stored) -> Tensor:
    read_now(sources_of(stored))
    return value_of(stored)


class TrainedModel:
    """Each weight is the base's, or what replaced it; rounded if training quantised it; plus its adapter's update.

    Without a checkpoint, it is the base as the run began with it.
    """

    def __init__(self, blueprint: Blueprint, checkpoint: Path | None, trained_in: torch.dtype) -> None:
        self.blueprint, self.spec, self.trained_in = blueprint, blueprint.spec, trained_in
        self.stored = dequantised(mapped_tensors(blueprint.base_folder), blueprint.own_config, trained_in)
        self.sources = sources_for(self.stored, blueprint.base)
        self.in_files = {name: weight for source in self.sources for name, weight in source.weights.items()}
        self.input_name, self.head_name = (f"{name}.weight" for name in embedding_names(blueprint.base))
        self.config_ties_head = has_tied_head(blueprint.base)
        pair = [self.in_files[name] for name in (self.input_name, self.head_name) if name in self.in_files]
        if self.config_ties_head and len(pair) == 2 and not torch.equal(*map(read, pair)):
            untie_head(blueprint.base)  # transformers goes by the files, and so did training
        self.base_ties = tied_names(blueprint.base)

        self.replaced: dict[str, Callable[[], Tensor]] = {}
        """Weights that the checkpoint or the starting adapter has whole, the checkpoint's first."""
        self.low_rank: dict[str, Callable[[], Tensor]] = {}
        shapes: dict[str, torch.Size] = {}
        if checkpoint:
            saved = SavedTensors(checkpoint)
            for name in saved.names(_POLICY):
                renamed, value = blueprint.rename(name), partial(saved.tensor, _POLICY + name)
                if "lora_" in name and self.spec.method != "full":
                    self.low_rank[renamed] = value
                else:
                    self.replaced[without_wrappers(renamed)], shapes[renamed] = value, saved.shapes[_POLICY + name]
            for name, weight in blueprint.inputs.adapter_weights().items():
                self.replaced.setdefault(blueprint.rename(name), weight.clone)
                shapes.setdefault(blueprint.rename(name), weight.shape)
            if not blueprint.head.predicts_tokens and f"{SCORE}.weight" not in self.replaced:
                raise Refusal(f"{checkpoint} has no score head, so its run never trained one.", "Train it again.")
        own_rows = [shapes[name][0] for name in (self.input_name, self.head_name) if name in shapes]
        self.rows = max(*own_rows or [vocabulary_size(blueprint.base)], len(blueprint.tokenizer))
        self.is_resized = self.rows != vocabulary_size(blueprint.base)
        self.model = blueprint.stock(self.rows if self.is_resized else None)
        self.ties = tied_names(self.model)

    @cached_property
    def adapted(self) -> Any:
        return self.blueprint.adapted(self.rows if self.is_resized else None)

    @cached_property
    def adapters(self) -> dict[str, tuple[str, Any]]:
        """peft's layers with their names, by the weight that each adapts."""
        modules = self.adapted.base_model.model.named_modules() if self.low_rank else ()
        return {
            f"{without_wrappers(name)}.{getattr(layer, 'parameter_name', 'weight')}": (name, layer)
            for name, layer in modules
            if isinstance(layer, LoraLayer)
        }

    @property
    def unties_head(self) -> bool:
        """Whether the head can no longer be the embeddings. Merging an adapter into it would change them too."""
        if not self.blueprint.head.predicts_tokens or not self.config_ties_head:
            return False
        return self.head_name in self.adapters or self.input_name not in self.ties[self.head_name]

    def has_token_rows(self, name: str) -> bool:
        return name.rpartition(".")[0] + ".weight" in (self.input_name, self.head_name)

    def is_replaced(self, name: str) -> bool:
        """Whether it differs from the base's, quantising and adapters aside."""
        tied = self.ties.get(name, [name])
        return any(each in self.replaced for each in tied) or (self.is_resized and self.has_token_rows(name))

    def is_changed(self, name: str) -> bool:
        return (
            self.is_replaced(name)
            or name in self.adapters
            or (bool(self.low_rank) and name in self.blueprint.quantized)
        )

    def before_adapting(self, name: str) -> Tensor:
        if replaced := [each for each in self.replaced if each in self.ties.get(name, [name])]:
            value = self.replaced[replaced[0]]()
        else:  # files hold one of a set of tied weights
            value = read(
                next(self.in_files[each] for each in (name, *self.base_ties.get(name, ())) if each in self.in_files)
            )
        return with_rows(value, self.rows) if self.is_resized and self.has_token_rows(name) else value

    @torch.no_grad()
    def weight(self, name: str, dtype: torch.dtype) -> Tensor:
        value = self.before_adapting(name)
        if self.low_rank and name in self.blueprint.quantized:
            value = as_quantized(value.to(self.trained_in), self.spec.method, self.blueprint.quantized[name])
        if name in self.adapters:
            return stochastically_rounded(self._merged(name, value.to(self.trained_in)), dtype)
        # In its own precision, training itself ran on the nearest values.
        is_coarser = self.is_replaced(name) and dtype != self.trained_in
        return stochastically_rounded(value, dtype) if is_coarser else value.to(dtype)

    def _merged(self, name: str, value: Tensor) -> Tensor:
        """By peft itself, in a copy of its layer that has values for a moment."""
        place, layer = self.adapters[name]
        layer, leaf = copy.deepcopy(layer), name.rpartition(".")[2]
        setattr(layer.get_base_layer(), leaf, nn.Parameter(value.to(torch.float32, copy=True)))
        for own in [each for each, _ in layer.named_parameters() if each.startswith("lora_")]:
            layer.get_submodule(own.removesuffix(".weight")).weight = nn.Parameter(self.low_rank[f"{place}.{own}"]())
        layer.merge(adapter_names=[TRAINED])
        merged: Tensor = getattr(layer.get_base_layer(), leaf).detach()
        setattr(layer.get_base_layer(), leaf, None)  # the layer is in a reference cycle, and so outlives this call
        return merged

    def in_memory(self) -> Any:
        """The whole merged language model, to generate with."""
        config = copy.deepcopy(self.model.config)
        with init_empty_weights(include_buffers=False):
            model = build(config, self.trained_in, self.blueprint.trusted, self.blueprint.whole)
        exact, weights = exact_names(model), dict[str, Tensor]()
        for name, place in model.state_dict(keep_vars=True).items():
            tied = [each for each in self.ties.get(name, ()) if each in weights]
            if tied and not self.is_changed(name):
                weights[name] = weights[tied[0]]
            elif any(each in self.in_files for each in self.base_ties.get(name, [name])):
                weights[name] = self.weight(name, torch.float32 if name in exact else place.dtype)
        model.load_state_dict(weights, strict=False, assign=True)
        take_over(model)  # the stock kernels for experts do not take every shape
        return model.eval()
