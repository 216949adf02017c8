"""One forward and backward pass on fake tensors, summed up so that any amount of checkpointing can be priced."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.torch import tree_leaves
from launcher.models.work import Ledger, Work
from launcher.plan.estimate.allocations import Allocation, AllocationCounter
from launcher.transforms.activation_offload import host_bytes


@dataclass(frozen=True)
class Savings:
    """What shrinks the activations: how many blocks are checkpointed and offloaded, and whether MLPs are tiled."""

    checkpointed: int = 0
    offloaded: int = 0
    tiled: bool = False


@dataclass(frozen=True)
class Trace:
    """Bytes beyond the weights and their gradients. Lists have an entry for each block that can be checkpointed."""

    saved: tuple[float, ...]
    """What a block keeps for its backward pass."""
    kept: tuple[float, ...]
    """What it keeps when it is checkpointed instead."""
    outside: float
    """Kept by everything that is not a block."""
    loss: float
    """On top of all that, while the loss and its gradient are worked out."""
    block: float
    """On top of what is kept, in a block's backward pass."""
    tail: float
    """The peak while no block holds anything: as the embeddings get their gradient, or as a frozen tower runs."""
    largest: Allocation
    work: dict[str, Work] = field(default_factory=dict)
    """Of the forward pass of the `blocks` that can be checkpointed, of the chunked `head`, and of the `rest`."""

    def on_host(self, offloaded: int) -> int:
        return sum(map(host_bytes, self.kept[:offloaded]))

    def held(self, checkpointed: int, offloaded: int) -> float:
        """At the end of the forward pass. The first block's input is still in the hands of the model."""
        return self.outside + sum(self.kept[max(offloaded - 1, 0) : checkpointed]) + sum(self.saved[checkpointed:])

    def in_backward(self, checkpointed: int, offloaded: int = 0) -> float:
        """The peak in the blocks' backward pass: in the last block, or in the last that is checkpointed."""
        if not checkpointed:
            return self.held(0, 0) + self.block
        away = max(0, min(offloaded, checkpointed - 2))  # its own input is back, and the next is on its way
        redone = self.outside + sum(self.kept[away : checkpointed - 1]) + max(self.saved[:checkpointed], default=0)
        return max(self.held(checkpointed, offloaded), redone) + self.block

    def times(self, factor: float) -> "Trace":
        """For that many times the tokens. It errs high, by the few buffers that do not grow with them."""
        return replace(NO_TRACE, saved=(0,) * len(self.saved), kept=(0,) * len(self.kept)).towards(self, factor, False)

    def towards(self, other: "Trace", share: float, chunked: bool) -> "Trace":
        """Between two micro-batch sizes. A chunked loss levels off, so the larger's value bounds it."""

        def mix(own: float, others: float) -> float:
            return own + (others - own) * share

        return replace(
            other,
            saved=tuple(map(mix, self.saved, other.saved)),
            kept=tuple(map(mix, self.kept, other.kept)),
            outside=mix(self.outside, other.outside),
            loss=other.loss if chunked and share else mix(self.loss, other.loss),
            block=mix(self.block, other.block),
            tail=mix(self.tail, other.tail),
            work={part: self.work.get(part, Work()) * (1 - share) + each * share for part, each in other.work.items()},
        )


NO_TRACE = Trace((), (), 0, 0, 0, 0, Allocation(0, (), "", None))


def _flowing(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.requires_grad]


class _Watcher:
    """Notes what is live as the passes enter and leave each block."""

    def __init__(self, counter: AllocationCounter, has_towers: bool) -> None:
        self.counter, self.has_towers, self.towers_peak = counter, has_towers, 0
        self.saved: dict[nn.Module, int] = {}
        self.kept: dict[nn.Module, int] = {}
        self.last: nn.Module | None = None
        self.entered = self.after_blocks = self.forward_peak = 0
        self.loss_peak: int | None = None
        self.blocks_peak: int | None = None

    def before(self, block: nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled():
            self.entered = self.counter.live
            flowing = _flowing(inputs)
            if self.last is None and self.has_towers:
                self.towers_peak = max(self.towers_peak, self.counter.restart_peak())
            if self.last is None and flowing:
                flowing[0].register_hook(self._blocks_done)

    def after(self, block: nn.Module, inputs: Any, outputs: Any) -> None:
        flowing = _flowing(outputs)
        if not flowing:
            return
        self.saved[block] = self.saved.get(block, 0) + self.counter.live - self.entered
        self.kept[block] = self.kept.get(block, 0) + sum(leaf.numel() * leaf.element_size() for leaf in flowing)
        self.last, self.after_blocks = block, self.counter.live
        self.forward_peak = max(self.forward_peak, self.counter.restart_peak())
        flowing[0].register_hook(self._loss_done)

    def _loss_done(self, grad: Tensor) -> None:
        if self.loss_peak is None:
            self.loss_peak = self.counter.restart_peak()

    def _blocks_done(self, grad: Tensor) -> None:
        self.blocks_peak = self.counter.restart_peak()


class _Bookkeeper:
    """Counts each block's work once for every block that it stands for."""

    def __init__(self, ledger: Ledger, repeats: Counter[nn.Module]) -> None:
        self.ledger, self.repeats, self.has_begun = ledger, repeats, False

    def _enter(self, part: str, repeats: int, *_: Any) -> None:
        self.ledger.part, self.ledger.repeats = part, repeats

    def before(self, block: nn.Module, inputs: Any) -> None:
        self._enter("blocks" if torch.is_grad_enabled() else "rest", self.repeats[block])
        if (flowing := _flowing(inputs)) and not self.has_begun:
            flowing[0].register_hook(partial(self._enter, "rest", 1))
        self.has_begun |= torch.is_grad_enabled()

    def after(self, block: nn.Module, inputs: Any, outputs: Any) -> None:
        self._enter("rest", 1)
        if flowing := _flowing(outputs):
            flowing[0].register_hook(partial(self._enter, "rest", self.repeats[block]))


def trace_pass(
    root: nn.Module,
    make_batch: Callable[[], Any],
    blocks: list[nn.Module],
    every_block: list[nn.Module],
    has_towers: bool = False,
) -> Trace:
    """Call it in fake mode. `blocks` can be checkpointed. One listed several times stands for that many like it."""
    for parameter in root.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.empty_like(parameter)
    grads = [parameter.grad for parameter in root.parameters() if parameter.grad is not None]
    counter = AllocationCounter([*root.parameters(), *root.buffers(), *grads])
    watcher, bookkeeper = _Watcher(counter, has_towers), _Bookkeeper(counter.ledger, Counter(every_block))
    observers: list[tuple[Any, list[nn.Module]]] = [(watcher, blocks), (bookkeeper, every_block)]
    hooks = [
        hook
        for observer, observed in observers
        for block in set(observed)
        for hook in (block.register_forward_pre_hook(observer.before), block.register_forward_hook(observer.after))
    ]
    try:
        with counter, counter.ledger:
            root(make_batch())["loss"].backward()
    finally:
        for hook in hooks:
            hook.remove()

    held = watcher.after_blocks
    if watcher.loss_peak is None:  # no blocks
        return replace(NO_TRACE, loss=counter.peak, largest=counter.largest, work=counter.ledger.parts)
    blocks_peak, tail = (counter.peak, 0) if watcher.blocks_peak is None else (watcher.blocks_peak, counter.peak)
    return Trace(
        saved=tuple(watcher.saved.get(block, 0) for block in blocks),
        kept=tuple(watcher.kept.get(block, 0) for block in blocks),
        outside=held - sum(watcher.saved.values()),
        loss=watcher.loss_peak - held,
        block=max(blocks_peak, watcher.forward_peak) - held,
        tail=max(tail, watcher.towers_peak),
        largest=counter.largest,
        work=counter.ledger.parts,
    )
