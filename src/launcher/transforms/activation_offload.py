"""Keeping the inputs of checkpointed blocks in host RAM between the forward and the backward pass.

On CUDA the copies run on a stream of their own: out while the block computes, and back while the one after it does.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from launcher.compat.torch import version_of
from launcher.errors import RunError

# torch rounds each pinned buffer up to a power of two, so a tensor goes into pages that are one already.
PAGE_BYTES = 2**24


def host_bytes(tensor_bytes: float) -> int:
    return math.ceil(tensor_bytes / PAGE_BYTES) * PAGE_BYTES


class Offloader:
    """The stream and the pages. Every copy is on that stream, so a page can be reused without waiting."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.streams = device, torch.get_device_module(device)
        self.stream = self.streams.Stream()
        self.free_pages: list[Tensor] = []
        self.newest: Callable[[], _Offloaded | None] = lambda: None

    def take_page(self) -> Tensor:
        if self.free_pages:
            return self.free_pages.pop()
        return torch.empty(PAGE_BYTES, dtype=torch.uint8, pin_memory=self.device.type == "cuda")

    def start_copies(self, targets: list[Tensor], sources: list[Tensor]) -> Any:
        """They begin once the work queued so far is done. Returns the event of their end."""
        self.stream.wait_stream(self.streams.current_stream())
        with self.streams.stream(self.stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return self.stream.record_event()

    def wait_for(self, event: Any) -> None:
        """The device waits; the host does not."""
        self.streams.current_stream().wait_event(event)

    def checkpoint(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """As torch's, with the block's first tensor, its hidden states, kept on the host."""
        given: list[Any] = [*args, *kwargs.values()]
        at = next((index for index, each in enumerate(given) if isinstance(each, Tensor)), None)
        if at is None or not torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        # Nothing that the backward pass keeps may refer to the hidden states, so the rest is bound without them.
        hidden, given[at], count, names = given[at], None, len(args), list(kwargs)

        def run(hidden: Tensor) -> Any:
            values = [*given[:at], hidden, *given[at + 1 :]]
            return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

        # The contiguous copy, if one is made, must live until it has been read.
        flat, version = hidden.detach().contiguous(), version_of(hidden)
        kept = _Offloaded(self, flat)
        with saved_tensors_hooks(lambda saved: kept if saved.numel() else saved, _unpack):
            outputs = checkpoint(run, hidden, use_reentrant=False)
        self.wait_for(kept.event)
        if version_of(hidden) != version:
            raise RunError("a block changes its input in place, so it cannot be checkpointed.", "Write x = x + y.")
        return outputs


def _bytes_of(tensor: Tensor) -> list[Tensor]:
    return list(tensor.view(-1).view(torch.uint8).split(PAGE_BYTES))


class _Offloaded:
    """One tensor in the host's pages."""

    def __init__(self, offloader: Offloader, tensor: Tensor) -> None:
        self.offloader, self.shape, self.dtype = offloader, tensor.shape, tensor.dtype
        self.fetched: Tensor | None = None
        self.earlier, offloader.newest = offloader.newest, weakref.ref(self)
        parts = _bytes_of(tensor)
        self.pages = [offloader.take_page() for _ in parts]
        self.filled = [page[: len(part)] for page, part in zip(self.pages, parts, strict=True)]
        self.event = offloader.start_copies(self.filled, parts)

    def start_fetching(self) -> None:
        if self.fetched is None:
            self.fetched = torch.empty(self.shape, dtype=self.dtype, device=self.offloader.device)
            self.event = self.offloader.start_copies(_bytes_of(self.fetched), self.filled)

    def fetch(self) -> Tensor:
        self.start_fetching()
        tensor, self.fetched = self.fetched, None
        assert tensor is not None
        self.offloader.wait_for(self.event)
        if earlier := self.earlier():  # its block's backward pass comes next
            earlier.start_fetching()
        return tensor

    def __del__(self) -> None:
        if self.fetched is not None:  # never used, so its memory may still be written to
            self.offloader.wait_for(self.event)
        self.offloader.free_pages += vars(self).get("pages", [])


def _unpack(packed: _Offloaded | Tensor) -> Tensor:
    """Some versions of torch's checkpoint also save an empty tensor."""
    return packed if isinstance(packed, Tensor) else packed.fetch()
