"""FlexAttention over a whole pack, for the soft caps, sinks and sliding windows that the flash kernel lacks."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.compat.torch import FakeTensor
from launcher.kernels.attention import Segments, TracedKernel, head_sizes, packed_attention
from launcher.kernels.banded import Band
from launcher.kernels.fused.base import TRIAL_TOKENS, Fusion, Trial, differentiated

_BLOCK = 256  # of tokens. Shorter packs would get torch's kernel for decoding, which is compiled apart


@cache
def _kernels() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Compiled, the mask's maker never holds an entry for each pair of tokens."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    return torch.compile(create_block_mask, dynamic=True), torch.compile(flex_attention, dynamic=True)


def _block_mask(lengths: list[int], window: int | None, device: torch.device) -> Any:
    counts = torch.tensor([*lengths, -sum(lengths) % _BLOCK])  # the padding is one more example
    places, first = torch.arange(int(counts.sum())), (counts.cumsum(0) - counts).repeat_interleave(counts)
    earliest = (torch.maximum(first, places - window + 1) if window else first).int().to(device, non_blocking=True)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= earliest[query])

    return _kernels()[0](sees, None, None, len(places), len(places), device=device)


@cache
def _soft_cap(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: torch.tanh(score / cap) * cap


class Attention(Fusion):
    """`packed_attention` hands it each layer that it `serves`."""

    name = "attention"

    def attach(self, model: Any) -> bool:
        text = model.policy.config.get_text_config()
        self.window, self.cap = getattr(text, "sliding_window", None), getattr(text, "attn_logit_softcapping", None)
        self.has_sinks = any(name.endswith(".sinks") for name, _ in model.policy.named_parameters())
        self.sizes, model.fused_attention = head_sizes([model.policy]), self
        return bool(model.packed and self.sizes and (self.window or self.cap or self.has_sinks))

    def serves(self, band: Band, query: Tensor, value: Tensor, sinks: Tensor | None) -> bool:
        is_needed = band.cap or sinks is not None or (band.window and band.window < query.shape[2])
        is_proven = query.shape[-1] == value.shape[-1] and query.shape[-1] in self.sizes
        return bool(self.on and is_needed and is_proven and not band.dropout)

    def __call__(self, segments: Segments, band: Band, *states: Tensor, sinks: Tensor | None) -> Tensor:
        tokens = states[0].shape[2]
        padded = [functional.pad(each, (0, 0, 0, -tokens % _BLOCK)) for each in states]
        if isinstance(states[0], FakeTensor):
            return TracedKernel.apply(*padded, segments.lengths, band.window)[:, :tokens]
        if band.window not in segments.block_masks:
            segments.block_masks[band.window] = _block_mask(segments.lengths, band.window, states[0].device)
        options = {"block_mask": segments.block_masks[band.window], "scale": band.scale, "enable_gqa": True}
        options["score_mod"] = _soft_cap(band.cap) if band.cap else None
        if sinks is None:
            outputs: Tensor = _kernels()[1](*padded, **options)
        else:
            # A sink adds e^sink to the softmax's denominator e^lse, which scales the output by sigmoid(lse - sink).
            from torch.nn.attention.flex_attention import AuxRequest

            outputs, extras = _kernels()[1](*padded, **options, return_aux=AuxRequest(lse=True))
            outputs = outputs * torch.sigmoid(extras.lse - sinks[:, None])[..., None].to(outputs.dtype)
        return outputs[:, :, :tokens].transpose(1, 2).contiguous()

    def _attend(self, lengths: list[int], window: int | None, *leaves: Tensor) -> Tensor:
        segments = Segments(lengths, (), leaves[0].device, fused=self)
        options = {"sliding_window": window, "softcap": self.cap, "s_aux": leaves[3] if self.has_sinks else None}
        outputs: Tensor = packed_attention(None, *leaves[:3], None, segments=segments, **options)[0]
        return outputs

    def trials(self, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
        tokens, draw = TRIAL_TOKENS[device.type], partial(torch.randn, device=device, dtype=dtype, requires_grad=True)
        for size in self.sizes:
            for lengths, window in (([tokens - 5], None), ([tokens, 1, 37], tokens // 4)):
                if window or self.cap or self.has_sinks:
                    leaves = [draw(1, heads, sum(lengths), size) for heads in (16, 4, 4)]
                    leaves += [draw(16)] if self.has_sinks else []
                    yield differentiated(partial(self._attend, lengths, window, *leaves), leaves, dtype)
