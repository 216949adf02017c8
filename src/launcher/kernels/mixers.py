"""Convolutional and recurrent layers over packed sequences.

Their kernels take boundaries only from optional packages, and only on a GPU. But they are causal, so each can run on
the examples as rows of a batch, with whatever follows as padding. The rest of the model keeps the packed layout.
"""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from launcher.compat.deepspeed import is_partitioned
from launcher.models.forward import wrap_forward

_BATCHES = 4
_DISTRIBUTIONS = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d", "mamba_ssm": "mamba-ssm"}


def find_mixers(model: Any) -> list[Any]:
    """All such layers start with a short convolution."""
    modules = model.get_decoder().modules()
    return [each for each in modules if any(isinstance(child, nn.Conv1d) for child in each.children())]


def _by_length(lengths: Sequence[int]) -> list[list[int]]:
    """The examples in a few batches, longest first. Each cut is the one that saves the most padding."""
    groups = [sorted(range(len(lengths)), key=lambda each: -lengths[each])]
    while len(groups) < _BATCHES:
        saved, index, at = max(
            ((lengths[group[0]] - lengths[example]) * (len(group) - at), index, at)
            for index, group in enumerate(groups)
            for at, example in enumerate(group)
        )
        if saved <= sum(lengths) // 20:
            break
        groups[index : index + 1] = groups[index][:at], groups[index][at:]
    return groups


class MixerBatches:
    """Where the examples of the current micro-batch go in batches of similar lengths, and where they come back."""

    def __init__(self, mixers: list[Any]) -> None:
        for mixer in mixers:
            wrap_forward(mixer, self.run)
        self.mixers = mixers
        self.batches: list[Tensor] = []
        self.back = torch.empty(0)

    def arrange(self, lengths: Sequence[int], device: torch.device) -> None:
        starts = list(accumulate(lengths, initial=0))
        back, filled, self.batches = np.empty(starts[-1], dtype=np.int64), 0, []
        for group in _by_length(lengths):
            width = lengths[group[0]]
            places = np.array([starts[each] for each in group])[:, None] + np.arange(width)
            self.batches.append(torch.tensor(places.clip(max=starts[-1] - 1)).to(device, non_blocking=True))
            for example in group:
                back[starts[example] : starts[example + 1]] = filled + np.arange(lengths[example])
                filled += width
        if any(map(is_partitioned, self.mixers[0].parameters())):
            # ZeRO-3 gathers at every call, so all ranks must make equally many.
            self.batches += [self.batches[0][:1, :2]] * (_BATCHES - len(self.batches))
        self.back = torch.tensor(back).to(device, non_blocking=True)

    @torch.compiler.disable
    def run(self, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("segments", None)
        batches = (hidden_states[0].index_select(0, each.flatten()).unflatten(0, each.shape) for each in self.batches)
        outputs = [forward(batch, *args, **kwargs).flatten(0, 1) for batch in batches]
        return torch.cat(outputs).index_select(0, self.back)[None]


def call_projections(model: Any) -> None:
    """In training, Mamba hands its output projection's bare weight to a fused kernel, which would skip an adapter."""
    for mixer in find_mixers(model):
        if hasattr(mixer, "A_log") and hasattr(mixer, "D"):
            mixer.register_forward_pre_hook(lambda module, _: setattr(module, "training", False))


def missing_kernels(model: Any) -> list[str]:
    """The packages that the model's layers would use on a GPU, and that are not installed."""
    named: set[str] = set()
    for module in {type(each).__module__ for each in find_mixers(model)}:
        with suppress(OSError):
            named.update(re.findall(r'with_fallback\("\w+", "(\w+)"', inspect.getsource(sys.modules[module])))
    return sorted(_DISTRIBUTIONS.get(name, name) for name in named if not importlib.util.find_spec(name))
