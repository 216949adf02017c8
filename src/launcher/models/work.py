"""What a pass asks of a device, counted as the planner's fake tensors run through it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from launcher.compat.torch import tree_leaves

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm")
_ALLOCATIONS = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "_unsafe_view", "lift_fresh")
_LOOKUPS, _OVERWRITES = ("embedding", "index_select", "gather", "index"), ("copy", "zero", "fill", "_foreach_copy")
_THIN = 64  # FLOPs a byte. Below that, a product waits for memory on every card


@dataclass(frozen=True)
class Work:
    """FLOPs, bytes and kernels, which the time model turns into seconds."""

    products: float = 0
    """FLOPs of matrix products."""
    attention: float = 0
    """FLOPs of attention kernels."""
    thin: float = 0
    """Bytes of products that are too thin to be bound by their FLOPs, as LoRA's are."""
    moved: float = 0
    """Bytes of activations that all other kernels read and write."""
    weights: float = 0
    """The same of weights, as in casting and dequantising. It does not grow with the tokens."""
    kernels: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(own + more for own, more in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, factor: float) -> "Work":
        return Work(*(each * factor for each in astuple(self)))


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _bytes(tensors: Sequence[Tensor]) -> int:
    """An expanded dimension is read once."""
    return sum(
        math.prod(size for size, stride in zip(each.shape, each.stride(), strict=True) if stride) * each.element_size()
        for each in tensors
    )


def _kernel(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> Work:
    size = _bytes([*reads, *writes])
    of_weights = bool(reads) and all(isinstance(each, nn.Parameter) for each in reads)
    return Work(weights=size, kernels=1) if of_weights else Work(moved=size, kernels=1)


def _work_of(func: Any, args: Any, result: Any) -> Work | None:
    name = func.overloadpacket.__name__.rstrip("_")
    if func.is_view or name in _ALLOCATIONS or not (isinstance(result, Tensor | tuple | list) or "foreach" in name):
        return None
    reads, writes = _tensors(args), _tensors(args[0] if result is None else result)
    if not writes:
        return None
    if name in _PRODUCTS:
        left, right = args[1:3] if "add" in name else args[:2]
        flops, size = 2 * left.numel() * right.shape[-1], _bytes([*reads, *writes])
        return Work(products=flops, kernels=1) if flops > _THIN * size else Work(thin=size, kernels=1)
    if "scaled_dot_product" in name:
        query, key = reads[1:3] if "backward" in name else reads[:2]
        is_causal = any(each is True for each in args)
        # Two products forward. Backward, the scores again and four gradients.
        flops = (10 if "backward" in name else 4) * query.numel() * key.shape[-2]
        return Work(attention=flops / 2 if is_causal else flops, kernels=1)
    if name in _LOOKUPS:
        return Work(moved=2 * _bytes(writes), kernels=1)
    return _kernel(_tensors(args[1:]) if name in _OVERWRITES else reads, writes)


class Ledger:
    """Work by part of the pass. Where the planner runs one piece for many that are alike, it counts that many times."""

    active: ClassVar["Ledger | None"] = None

    def __init__(self) -> None:
        self.parts: defaultdict[str, Work] = defaultdict(Work)
        self.part, self.repeats = "rest", 1.0

    def add(self, work: Work | None) -> None:
        if work:
            self.parts[self.part] += work if self.repeats == 1 else work * self.repeats

    def note(self, func: Any, args: Any, result: Any) -> None:
        self.add(_work_of(func, args, result))

    def __enter__(self) -> "Ledger":
        Ledger.active = self
        return self

    def __exit__(self, *_: object) -> None:
        Ledger.active = None


@contextmanager
def standing_for(repeats: float, part: str | None = None) -> Iterator[None]:
    if (ledger := Ledger.active) is None:
        yield
        return
    before = ledger.part, ledger.repeats
    ledger.part, ledger.repeats = part or ledger.part, ledger.repeats * repeats
    try:
        yield
    finally:
        ledger.part, ledger.repeats = before


def count(work: Work) -> None:
    if Ledger.active:
        Ledger.active.add(work)


def stand_in(reads: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The output of one kernel that fake tensors cannot run."""
    output = reads[0].new_empty(shape, dtype=dtype)
    count(_kernel(reads, [output]))
    return output
