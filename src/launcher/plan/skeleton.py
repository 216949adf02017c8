"""A model of fake tensors, with the shapes of the real one and none of its memory."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from launcher.models.blocks import find_blocks
from launcher.models.experts import fused_experts
from launcher.models.quantize import QuantizedLinear
from launcher.models.towers import tower_modules
from launcher.models.work import Work, count


class RepeatedBlock(nn.Module):
    """Stands in for a block that is just like another, so that only one of each kind is adapted and traced."""

    def __init__(self, original: nn.Module, first_outputs: list[Any]) -> None:
        super().__init__()
        self.__dict__.update(original=original, first_outputs=first_outputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["original"], name)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        extras = self.first_outputs[0]
        return hidden_states if extras is None else (hidden_states, *[None] * extras)


def _chosen_in(block: str, chosen: Collection[str]) -> frozenset[str]:
    return frozenset(name.removeprefix(block) for name in chosen if f"{name}.".startswith(f"{block}."))


def thin_out(model: Any, chosen: Collection[str] = (), with_towers: bool = False) -> None:
    """Keep the first block of each stack and the last of each kind.

    `chosen` names what trains in some blocks and not in others. Those differ in kind, as do frozen blocks before and
    behind the first of them. Towers that are run stay whole, since a model may read any of their blocks' outputs.
    """
    stacks: dict[str, list[tuple[str, nn.Module]]] = {}
    towers = tower_modules(model) if with_towers else ()
    for name, block in find_blocks(model).items():
        if block not in towers:
            stacks.setdefault(name.rpartition(".")[0], []).append((name, block))
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or []
    for stack in stacks.values():
        first_outputs: list[Any] = [None]

        def note_outputs(module: nn.Module, inputs: Any, outputs: Any, noted: list[Any] = first_outputs) -> None:
            noted[0] = None if isinstance(outputs, Tensor) else len(outputs) - 1

        stack[0][1].register_forward_hook(note_outputs)
        originals: dict[Any, nn.Module] = {}
        parts = [_chosen_in(name, chosen) for name, _ in stack]
        for index, (name, block) in reversed(list(enumerate(stack))[1:]):
            shapes = tuple((key, parameter.shape) for key, parameter in block.named_parameters())
            kind = type(block), shapes, parts[index], any(parts[:index]), *layer_types[index : index + 1]
            original = originals.setdefault(kind, block)
            if original is not block:
                model.set_submodule(name, RepeatedBlock(original, first_outputs))


def make_fake(model: nn.Module, device: torch.device | str = "cpu") -> None:
    """Turn a model on the meta device into fake tensors, keeping tied weights tied. Call it in fake mode."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, old in [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]:
            if old not in made:
                new = torch.empty(old.shape, dtype=old.dtype, device=device)
                made[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            setattr(module, name, made[old])


def traced_format(kind: type[QuantizedLinear] | None) -> type[QuantizedLinear] | None:
    """The quantised layer, with its kernels replaced by allocations of the same size."""
    if kind is None:
        return None
    real = kind

    class Traced(QuantizedLinear):
        bits, scale_bytes_per_weight = real.bits, real.scale_bytes_per_weight
        decoding_kernels, only_experts = real.decoding_kernels, real.only_experts

        def quantize(self, weight: Tensor, scales: Tensor | None) -> Tensor:
            return weight.new_empty(self.packed_bytes, dtype=torch.uint8)

        def rows(self, start: int, stop: int) -> Tensor:
            decoded = self.packed.new_empty(stop - start, self.in_features, dtype=self.compute_dtype)
            more = 2 * (self.decoding_kernels - 1)  # each further kernel reads and writes about as much
            moved = decoded.numel() * self.bits / 8 + (1 + more) * decoded.nbytes
            count(Work(weights=moved, kernels=self.decoding_kernels))
            return decoded

    return Traced


@dataclass(frozen=True)
class Unit:
    """The parameters that are gathered together: one block's, or all that belong to no block."""

    trained: int
    frozen: int
    frozen_bytes: int
    """Frozen weights as stored, quantised or not."""
    unsharded_bytes: int
    """Buffers and quantisation scales, which every rank holds whole."""
    largest: int
    """Elements of its largest tensor, before quantising."""
    largest_trained: int
    small_trained: int
    """Trained elements in tensors too small for 8-bit optimizer state."""
    trained_embeddings: int
    """Those in embeddings that are larger."""
    trained_experts: int = 0
    frozen_expert_bytes: int = 0
    """The parts of `trained` and `frozen_bytes` that are fused experts' own weights."""

    def beside_peers(self, ranks: int) -> "Unit":
        """What one of so many ranks that share the experts ever has whole."""
        elsewhere = 1 - 1 / ranks
        trained = self.trained - round(self.trained_experts * elsewhere)
        return replace(
            self, trained=trained, frozen_bytes=self.frozen_bytes - round(self.frozen_expert_bytes * elsewhere)
        )


def measure_unit(modules: list[nn.Module]) -> Unit:
    parameters = {id(parameter): parameter for module in modules for parameter in module.parameters(recurse=False)}
    trained = [parameter.numel() for parameter in parameters.values() if parameter.requires_grad]
    frozen = [parameter for parameter in parameters.values() if not parameter.requires_grad]
    embeddings = {module.weight for module in modules if isinstance(module, nn.Embedding)} - {None}
    layers = [module for module in modules if isinstance(module, QuantizedLinear)]
    quantized = [layer.in_features * layer.out_features for layer in layers]
    scales = sum(math.ceil(size * layer.scale_bytes_per_weight) for size, layer in zip(quantized, layers, strict=True))
    experts = [each for module in modules if "" in fused_experts(module) for each in module.parameters(recurse=False)]
    return Unit(
        trained_experts=sum(each.numel() for each in experts if each.requires_grad),
        frozen_expert_bytes=sum(each.nbytes for each in experts if not each.requires_grad),
        trained=sum(trained),
        frozen=sum(each.numel() for each in frozen) + sum(quantized) - sum(layer.packed.numel() for layer in layers),
        frozen_bytes=sum(each.numel() * each.element_size() for each in frozen),
        unsharded_bytes=scales
        + sum(each.numel() * each.element_size() for m in modules for each in m.buffers(recurse=False)),
        largest=max([*quantized, *(parameter.numel() for parameter in parameters.values())], default=0),
        largest_trained=max(trained, default=0),
        small_trained=sum(size for size in trained if size < 4096),
        trained_embeddings=sum(each.numel() for each in embeddings if each.requires_grad and each.numel() >= 4096),
    )
