"""Attention with a sliding window, a soft cap or sinks, which SDPA lacks, a block of queries at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from launcher.compat.torch import FakeTensor
from launcher.models.work import standing_for

QUERY_BLOCK = 512
Blocks = Callable[[], Iterable[tuple[slice, slice | Tensor]]]
"""Gives each block's queries, and the keys that they may see. Those end with the queries' own."""


@dataclass(frozen=True)
class Band:
    """The settings of one attention layer. Call it on one sequence's queries, keys and values."""

    scale: float
    dropout: float
    window: int | None
    cap: float | None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """Scores or masks are made again in the backward pass rather than kept."""
        if not self.dropout:
            return self.over(
                partial(self.blocks, query.shape[2], isinstance(query, FakeTensor)), query, key, value, sinks
            )
        # torch's checkpoint draws the same dropout again. Each block's gradient is then as large as the example.
        spans = self.blocks(query.shape[2], is_traced=False)
        blocks = [(query[:, :, rows], key[:, :, seen], value[:, :, seen]) for rows, seen in spans]
        return torch.cat([checkpoint(self.attend, *block, sinks, use_reentrant=False) for block in blocks], dim=2)

    def over(self, blocks: Blocks, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        outputs: Tensor = _ByBlocks.apply(self, blocks, query, key, value, sinks)
        return outputs

    def blocks(self, length: int, is_traced: bool) -> Iterator[tuple[slice, slice]]:
        """Each block's queries, and the keys that they may see."""
        starts = range(0, length, QUERY_BLOCK)
        repeats = 1.0
        if is_traced and len(starts) > 2:
            # The planner's. The last blocks take the most memory, and the others see fewer keys on average.
            reach = min(self.window or length, length) / length
            starts, repeats = starts[-2:], length / (length - starts[-2]) * (1 - reach / 2)
        with standing_for(repeats):
            for start in starts:
                end = start + QUERY_BLOCK
                yield slice(start, end), slice(max(0, start - self.window + 1) if self.window else 0, end)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        """The last queries of a sequence against the keys that they may see."""
        queries, keys = query.shape[2], key.shape[2]
        visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        if self.window:
            visible = visible.triu(keys - queries - self.window + 1)
        if not self.cap and sinks is None:
            return functional.scaled_dot_product_attention(query, key, value, visible, self.dropout, scale=self.scale)
        scores = query @ key.transpose(2, 3) * (self.scale / (self.cap or 1))
        scores = (torch.tanh(scores) * self.cap if self.cap else scores).masked_fill(~visible, float("-inf"))
        if sinks is not None:  # one more score for each head, with no value
            scores = torch.cat([scores, sinks.to(scores.dtype)[None, :, None, None].expand(-1, -1, queries, -1)], dim=3)
        weights = scores.softmax(dim=-1, dtype=torch.float32)[..., :keys]
        return functional.dropout(weights.to(value.dtype), self.dropout) @ value


class _ByBlocks(torch.autograd.Function):
    """Adds each block's gradients in place. Autograd would first pad each to the length of the example."""

    @staticmethod
    def forward(
        ctx: Any, band: Band, blocks: Blocks, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.blocks, device = blocks, query.device.type
        ctx.band, ctx.autocast = band, (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        # Laid out by token, as the model wants it next.
        outputs = value.new_empty(1, query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
        for rows, seen in blocks():
            outputs[:, :, rows] = band.attend(query[:, :, rows], key[:, :, seen], value[:, :, seen], sinks)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [each for each in ctx.saved_tensors if each is not None]
        totals = [torch.zeros_like(each) for each in inputs]
        for rows, seen in ctx.blocks():
            spans = [(..., span, slice(None)) for span in (rows, seen, seen)] + [(...,)] * (len(inputs) - 3)
            block = [each[span].detach().requires_grad_() for each, span in zip(inputs, spans, strict=True)]
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                outputs = ctx.band.attend(*block)
            found = torch.autograd.grad(outputs, block, grads[0][:, :, rows].to(outputs.dtype))
            for total, span, grad in zip(totals, spans, found, strict=True):
                total[span] += grad
        return (None, None, *totals, None)[:6]
