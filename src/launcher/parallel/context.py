"""Context parallelism: each rank of a group holds one slice of a pack's tokens.

Only attention looks at other tokens. Around it, an all-to-all trades a slice of the tokens with all heads for all
tokens with a slice of the heads, as in DeepSpeed-Ulysses. So attention itself runs as it does on one device.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from launcher.data.batch import Batch, ContextSlice

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values of (1, heads, tokens, size) to (1, tokens, heads, size)."""


class _Collective(torch.autograd.Function):
    """For a collective that is its own transpose, as an all-to-all and a sum over ranks are."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, collective: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.collective = collective
        return collective(values.contiguous())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.collective(grads[0].contiguous()), None


def repeat_heads(states: Tensor, heads: int) -> Tensor:
    return states if states.shape[1] == heads else states.repeat_interleave(heads // states.shape[1], dim=1)


class ContextGroup:
    """One rank's place among those that share each sequence. It splits batches, and trades slices around attention."""

    def __init__(self, size: int, rank: int, group: Any = None) -> None:
        self.size, self.rank, self.group = size, rank, group

    @classmethod
    def join(cls, size: int) -> "ContextGroup":
        """Every rank must call this. A group is of neighbouring ranks, and so inside a node where it can be."""
        return cls(size, dist.get_rank() % size, dist.new_subgroups(size)[0])

    def all_to_all(self, sent: Tensor) -> Tensor:
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self.group)
        return received

    def all_reduce(self, own: Tensor) -> Tensor:
        dist.all_reduce(total := own.clone(), group=self.group)
        return total

    def split(self, batch: Batch) -> Batch:
        """This rank's part of a packed batch on the host. Its lengths and counts stay those of the whole."""
        tokens = sum(batch["lengths"])
        width = math.ceil(tokens / self.size)
        start, padding = self.rank * width, self.size * width - tokens
        first, last = torch.searchsorted(batch["positions"], torch.tensor([start, start + width])).tolist()
        padded = {name: functional.pad(values, (0, padding)) for name, values in batch["inputs"].items()}
        own = batch.copy()
        own["inputs"] = {name: values[:, start : start + width].clone() for name, values in padded.items()}
        own["positions"] = batch["positions"][first:last] - start
        own["targets"] = batch["targets"][first:last].clone()
        real_tokens = min(max(tokens - start, 0), width)
        own["context_slice"] = ContextSlice(padding=padding, real_tokens=real_tokens, targets_before=first)
        return own

    def sum(self, own: Tensor) -> Tensor:
        """Every rank then has the whole loss. The loop counts it, and its targets, once for each of them."""
        total: Tensor = _Collective.apply(own, self.all_reduce)
        return total

    def gather(self, own: Tensor, batch: Batch) -> Tensor:
        """From a value for each of this rank's targets to one for each of the whole batch's."""
        before = batch["context_slice"]["targets_before"]
        around = (*(0, 0) * (own.ndim - 1), before, sum(batch["target_counts"]) - before - len(own))
        return self.sum(functional.pad(own, around))

    def own_heads(self, values: Tensor) -> Tensor:
        """From a value for each head to one for each of those that this rank attends with."""
        return functional.pad(values, (0, -len(values) % self.size)).view(self.size, -1)[self.rank]

    def attend(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads = query.shape[1]
        # Each rank needs the keys of its own queries. Where heads do not divide, each query gets its own key.
        key_heads = heads if heads % self.size else math.lcm(key.shape[1], self.size)
        key, value = (self._to_heads(repeat_heads(states, key_heads)) for states in (key, value))
        outputs = attend(self._to_heads(query), key, value)
        by_sender = _Collective.apply(outputs[0].unflatten(0, (self.size, -1)), self.all_to_all)
        own: Tensor = by_sender.transpose(0, 1).flatten(1, 2)[None]
        return own if own.shape[2] == heads else own[:, :, :heads].contiguous()

    def _to_heads(self, states: Tensor) -> Tensor:
        if spare := -states.shape[1] % self.size:
            states = functional.pad(states, (0, 0, 0, 0, 0, spare))
        by_receiver = states[0].unflatten(0, (self.size, -1)).transpose(1, 2)
        by_sender: Tensor = _Collective.apply(by_receiver, self.all_to_all)
        return by_sender.flatten(0, 1).transpose(0, 1)[None]
