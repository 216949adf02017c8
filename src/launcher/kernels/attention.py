"""Causal attention over packed sequences. None sees another, and no mask spans the pack.

The rollouts of one prompt are the exception: the first holds the prompt, and the others attend to it there.
"""

import inspect
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from launcher.compat.torch import FakeTensor
from launcher.errors import first_line
from launcher.kernels.banded import QUERY_BLOCK, Band
from launcher.models.work import Work, count
from launcher.parallel.context import ContextGroup, repeat_heads

PACKED = "launch_packed"


class Segments:
    """The lengths of the examples in a pack. For heads of `flash_sizes`, one flash kernel covers them all."""

    def __init__(
        self,
        lengths: Sequence[int],
        flash_sizes: Collection[int],
        device: torch.device,
        context: ContextGroup | None = None,
        fused: Any = None,
        shared: Sequence[int] = (),
        repeated_length: int | None = None,
    ) -> None:
        self.lengths, self.flash_sizes, self.context = list(lengths), flash_sizes, context
        self.fused, self.block_masks = fused, dict[int | None, Any]()
        self.device, self.shared = device, [*shared, *[0] * (len(lengths) - len(shared))]
        self.key_lengths = [own + before for own, before in zip(self.lengths, self.shared, strict=True)]
        self.bounds = self._bounds(self.lengths) if flash_sizes else None
        self.is_repeated = set(self.lengths) == {repeated_length} and not any(self.shared)
        """Whether all have the one length that cuDNN has built its kernel for."""

    def _on_device(self, values: Tensor) -> Tensor:
        return (values.pin_memory() if self.device.type == "cuda" else values).to(self.device, non_blocking=True)

    def _bounds(self, lengths: list[int]) -> Tensor:
        return self._on_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))

    @cached_property
    def key_bounds(self) -> Tensor:
        return self._bounds(self.key_lengths)

    @cached_property
    def keys_seen(self) -> Tensor:
        """For one sequence after another: the places of the tokens that it shares, and then of its own."""
        places, holder = [], 0
        for start, length, shared in zip(accumulate([0, *self.lengths]), self.lengths, self.shared, strict=False):
            holder = holder if shared else start
            places += [holder + torch.arange(shared), start + torch.arange(length)]
        return self._on_device(torch.cat(places))

    def _sharing_blocks(self, window: int | None) -> Iterator[tuple[slice, Tensor]]:
        sequences = zip(self.lengths, self.shared, self.keys_seen.split(self.key_lengths), strict=True)
        for start, (length, shared, keys) in zip(accumulate([0, *self.lengths]), sequences, strict=False):
            for first in range(0, length, QUERY_BLOCK):
                last = min(first + QUERY_BLOCK, length)
                earliest = max(0, shared + first - window + 1) if window else 0
                yield slice(start + first, start + last), keys[earliest : shared + last]

    def plain(self, band: Band, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        """One example at a time."""
        # Kernels without grouped-query support would otherwise give way to the quadratic one.
        key, value = repeat_heads(key, query.shape[1]), repeat_heads(value, query.shape[1])
        if any(self.shared):
            return band.over(partial(self._sharing_blocks, band.window), query, key, value, sinks).transpose(1, 2)
        if len(self.lengths) == 1:
            return _one_example(query, key, value, sinks, band).transpose(1, 2).contiguous()
        examples = zip(*(states.split(self.lengths, dim=2) for states in (query, key, value)), strict=True)
        return torch.cat([_one_example(q, k, v, sinks, band).transpose(1, 2) for q, k, v in examples], dim=1)


def _one_example(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, band: Band) -> Tensor:
    if band.cap or sinks is not None or (band.window and query.shape[2] > band.window):
        return band(query, key, value, sinks)
    return functional.scaled_dot_product_attention(query, key, value, None, band.dropout, True, scale=band.scale)


def _varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    else:
        key, value = repeat_heads(key, query.shape[1]), repeat_heads(value, query.shape[1])
    queries, keys, values = (states[0].transpose(0, 1) for states in (query, key, value))
    bounds = key_bounds = segments.bounds
    if any(segments.shared):  # the kernel lines each sequence's last query up with its last key
        keys, values, key_bounds = keys[segments.keys_seen], values[segments.keys_seen], segments.key_bounds
    longest = max(segments.lengths), max(segments.key_lengths)
    outputs: Any = varlen_attn(queries, keys, values, bounds, key_bounds, *longest, **options)  # type: ignore[arg-type]
    return outputs[None]


def _repeated(query: Tensor, key: Tensor, value: Tensor, length: int, scale: float) -> Tensor:
    """Sequences of one length, as a batch."""
    query, key, value = (states[0].unflatten(1, (-1, length)).transpose(0, 1) for states in (query, key, value))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if query.is_cuda else SDPBackend.FLASH_ATTENTION):
        outputs = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
    return outputs.transpose(1, 2).flatten(0, 1)[None]


class TracedKernel(torch.autograd.Function):
    """For the planner: what one kernel over a whole pack keeps, allocates and computes."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], window: int | None) -> Tensor:
        reaches = [min(window or length, length) for length in lengths]
        pairs = sum(reach * (length - reach / 2) for length, reach in zip(lengths, reaches, strict=True))
        _, heads, tokens, size = query.shape
        ctx.flops, outputs = 4 * pairs * heads * size, query.new_empty(1, tokens, heads, size)
        ctx.save_for_backward(query, key, value, outputs, query.new_empty(heads, tokens, dtype=torch.float32))
        count(Work(attention=ctx.flops, kernels=1))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = ctx.saved_tensors
        count(Work(attention=2.5 * ctx.flops, kernels=3))
        # The flash kernel sums the queries' gradient in fp32, and has keys' and values' gradients for every query head.
        scratch = [torch.empty_like(query, dtype=dtype) for dtype in (torch.float32, query.dtype, query.dtype)]
        found = [torch.empty_like(each) for each in (query, key, value)]
        del scratch
        return (*found, None, None)


def _whole_pack(
    segments: Segments, band: Band, sinks: Tensor | None, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    has_flash = query.shape[-1] in segments.flash_sizes and query.shape[-1] == value.shape[-1]
    if has_flash and not (band.cap or band.dropout) and sinks is None:
        if isinstance(query, FakeTensor) and query.is_cpu:
            return TracedKernel.apply(query, key, value, segments.lengths, band.window)
        if segments.is_repeated and not band.window:
            return _repeated(query, key, value, segments.lengths[0], band.scale)
        return _varlen(query, key, value, segments, band.scale, band.window)
    if segments.fused and not any(segments.shared) and segments.fused.serves(band, query, value, sinks):
        outputs: Tensor = segments.fused(segments, band, query, key, value, sinks=sinks)
        return outputs
    return segments.plain(band, query, key, value, sinks)


@torch.compiler.disable  # lengths change with every batch, and would recompile the block
def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Segments,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From (1, heads, tokens, size) to (1, tokens, heads, size), as transformers expects. `s_aux` are sinks."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)
    sinks = segments.context.own_heads(s_aux) if segments.context and s_aux is not None else s_aux
    attend = partial(_whole_pack, segments, Band(scale, dropout, sliding_window, softcap), sinks)
    return (segments.context.attend(attend, query, key, value) if segments.context else attend(query, key, value)), None


AttentionInterface.register(PACKED, packed_attention)


def _varlen_error(device: torch.device, dtype: torch.dtype, head_size: int, shares: bool, repeated: bool) -> float:
    """The flash kernel's largest relative error against the plain path in fp32, gradients included."""
    generator = torch.Generator().manual_seed(0)
    lengths = [72, 72] if repeated else [37, 11 if shares else 1, 90]
    states = [
        torch.randn(1, heads, sum(lengths), head_size, generator=generator).to(device, dtype) for heads in (4, 2, 2)
    ]

    def attend(varlen: bool, window: int | None) -> list[Tensor]:
        inputs = [each.detach().to(dtype if varlen else torch.float32).requires_grad_() for each in states]
        segments = Segments(
            lengths, [head_size] if varlen else [], device, shared=[0, 20, 0] if shares else (), repeated_length=72
        )
        outputs, _ = packed_attention(None, *inputs, None, segments=segments, sliding_window=window)
        return [each.float() for each in (outputs, *torch.autograd.grad(outputs.float().square().sum(), inputs))]

    pairs = [pair for window in (None, 5) for pair in zip(attend(True, window), attend(False, window), strict=True)]
    return max(float(((fast - plain).norm() / plain.norm()).detach().nan_to_num(1)) for fast, plain in pairs)


def varlen_fault(
    device: torch.device, dtype: torch.dtype, head_size: int, shares: bool = False, repeated: bool = False
) -> str | None:
    """Why the flash kernel must not be used here for heads of this size. `shares` is for rollouts of one prompt."""
    try:
        error_share = _varlen_error(device, dtype, head_size, shares, repeated)
    except Exception as error:  # whatever is wrong with it, the plain path still works
        return first_line(error)[:200]
    return f"it differs from the plain path by {error_share:.0%}" if error_share > 0.03 else None


def head_sizes(models: Iterable[Any]) -> list[int]:
    """From the layers rather than the config, since they need not all be alike."""
    layers = [module for model in models for module in model.get_decoder().modules()]
    sizes = {vars(layer).get(name) for layer in layers for name in ("head_dim", "head_size")}
    return sorted(size for size in sizes if isinstance(size, int))
