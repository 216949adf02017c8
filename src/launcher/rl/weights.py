"""The policy's current weights, in the forms that engines take. The trainer's own are only ever read.

They go into a second, bare copy of the model, with none of the hooks that sharding adds. So an engine can run it as
often as it likes, whatever the other ranks do. That copy holds no memory between steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from launcher.kernels.fused.lora import Lora
from launcher.kernels.onednn import use_onednn
from launcher.models.adapter_files import PREFIX, without_wrappers
from launcher.models.adapters import TRAINED, lora_layers
from launcher.models.blocks import find_blocks
from launcher.models.loading.stored import Source
from launcher.models.quantize import QuantizedExperts, QuantizedLinear, is_transposed

Whole = Callable[[nn.Parameter], Tensor]
"""`Strategy.whole`. Every rank makes the same calls."""


def _bare(module: nn.Module) -> nn.Module:
    """Of the same class and settings, with no hooks."""
    bare = object.__new__(type(module))
    nn.Module.__init__(bare)
    vars(bare).update({name: value for name, value in vars(module).items() if name not in vars(bare)})
    for name, child in module.named_children():
        bare.add_module(name, _bare(child))
    for name, parameter in module.named_parameters(recurse=False):
        vars(bare).pop(name, None)
        bare.register_parameter(name, parameter)
    return bare


class Weights:
    """`copy` is the policy as it is built, and `live` is the same as it trains. Every rank makes the same calls."""

    def __init__(
        self,
        copy: Any,
        live: Any,
        whole: Whole,
        device: torch.device,
        fuses_lora: bool = False,
        in_files: Callable[[], list[Source]] = list,
    ) -> None:
        """`in_files` gives how the base's files hold each weight. Only `merged` needs that."""
        self.copy, self.live, self.whole, self.device, self.dtype = copy.eval(), live, whole, device, copy.config.dtype
        self.in_files = cache(in_files)
        self.blocks = list(find_blocks(copy))
        self.transposed = {name for name, module in copy.named_modules() if is_transposed(module)}
        self._take_quantized_layers()
        self.sources: dict[nn.Parameter, str] = {}
        """For each of the copy's parameters, its name in the live model."""
        self._empty()
        if device.type == "cpu":
            use_onednn(copy.modules())
        if fuses_lora:
            fusion = Lora()
            fusion.on = fusion.attach(SimpleNamespace(adapted=lora_layers(copy)))

    def _take_quantized_layers(self) -> None:
        inside: tuple[str, ...] = ()
        for name, module in self.live.named_modules():
            if isinstance(module, QuantizedLinear | QuantizedExperts) and not name.startswith(inside):
                owner, _, leaf = name.rpartition(".")
                delattr(self.copy.get_submodule(owner), leaf)
                setattr(self.copy.get_submodule(owner), leaf, _bare(module))
                inside = (f"{name}.",)

    def _empty(self) -> None:
        empties: dict[int, nn.Parameter] = {}  # tied weights stay tied
        for name, parameter in list(self.copy.named_parameters(remove_duplicate=False)):
            owner, _, leaf = name.rpartition(".")
            empty = empties.setdefault(id(parameter), nn.Parameter(torch.empty(0, device=self.device), False))
            setattr(self.copy.get_submodule(owner), leaf, empty)
            self.sources.setdefault(empty, name)
        for name, _ in list(self.copy.named_buffers(remove_duplicate=False)):
            owner, _, leaf = name.rpartition(".")
            setattr(self.copy.get_submodule(owner), leaf, self.live.get_buffer(name))

    @contextmanager
    def _filled(self, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        parameters = list(parameters)
        for parameter in parameters:
            parameter.data = self.whole(self.live.get_parameter(self.sources[parameter]))
        try:
            yield
        finally:
            for parameter in parameters:
                parameter.data = parameter.new_empty(0)

    @contextmanager
    def whole_model(self) -> Iterator[Any]:
        """A transformers model to run. Adapters stay apart from their base, so no update is lost to rounding."""
        with self._filled(self.sources):
            yield self.copy

    def adapter(self) -> dict[str, Tensor]:
        """As peft's files have it."""
        names = [name for name in self.sources.values() if "lora_" in name and f".{TRAINED}." in name]
        return {
            PREFIX + name.replace(f".{TRAINED}.", "."): self.whole(self.live.get_parameter(name)).cpu()
            for name in names
        }

    def _merged(self, names: list[str]) -> dict[str, Tensor]:
        found = {}
        for name in (each for each in names if "lora_" not in each):
            owner, _, leaf = name.rpartition(".")
            if leaf != "packed":
                value = self.copy.get_parameter(name)
            elif isinstance(self.copy.get_submodule(owner.rpartition(".")[0]), QuantizedExperts):
                name = owner.rpartition(".")[0]
                value = self.copy.get_submodule(name).weight
                value = value.mT if self.copy.get_submodule(name.rpartition(".")[0]).is_transposed else value
            else:
                name, value = f"{owner}.weight", self.copy.get_submodule(owner).weight
                value = value.T if owner in self.transposed else value
            if name.endswith(".base_layer.weight"):
                layer = self.copy.get_submodule(name.removesuffix(".base_layer.weight"))
                update = layer.lora_B[TRAINED].weight.float() @ layer.lora_A[TRAINED].weight.float()
                update = (update.T if owner in self.transposed else update) * layer.scaling[TRAINED]
                value = (value.float() + update).to(value.dtype)
            found[without_wrappers(name)] = value.detach()
        return found

    def merged(self) -> Iterator[dict[str, Tensor]]:
        """Each block and then the rest, dequantised and with any adapter added, under the names of the base's files."""
        parts: dict[str, dict[nn.Parameter, str]] = {block: {} for block in (*self.blocks, "")}
        for parameter, name in self.sources.items():
            parts[next((block for block in self.blocks if name.startswith(f"{block}.")), "")][parameter] = name
        for part in parts.values():
            with self._filled(part):
                found = self._merged(list(part.values()))
                own = [source for source in self.in_files() if source.weights.keys() <= found.keys()]
                stored = (source.as_stored({name: found[name] for name in source.weights}) for source in own)
                yield {key: value for tensors in stored for key, value in tensors.items()}
