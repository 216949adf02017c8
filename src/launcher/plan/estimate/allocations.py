"""Counting the bytes of live tensors while fake ones run through a model."""

import inspect
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from launcher.compat.torch import GROUPED_MM, FakeTensor, TorchDispatchMode, tree_leaves
from launcher.models.work import Ledger
from launcher.user_code import is_users_file


@dataclass(frozen=True)
class Allocation:
    """One tensor, as a refusal describes it."""

    bytes: int
    shape: tuple[int, ...]
    dtype: str
    source: str | None
    """The user's line that led to it."""


def _users_line() -> str | None:
    """Inside the traced pass. A script that only asked for the plan made no tensor."""
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code.co_name != "trace_pass":
        if is_users_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}, line {frame.f_lineno}"
        frame = frame.f_back
    return None


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, **_: Any) -> Tensor:
    """The experts' matrix product. torch's own shape rule for it takes only bf16, although its kernels take more."""
    if left.ndim == right.ndim == 2 and offs is not None:
        return left.new_empty(len(offs), left.shape[0], right.shape[1])
    return left.new_empty(*(left.shape[:-1] if right.ndim == 3 else left.shape[1:-1]), right.shape[-1])


class AllocationCounter(TorchDispatchMode):
    """Enter it around a pass. It sees every operator, and keeps the live bytes, their peak and the largest tensor."""

    def __init__(self, existing: list[Tensor]) -> None:
        super().__init__()
        self.ledger = Ledger()
        self.live = self.peak = 0
        self.largest = Allocation(0, (), "", None)
        self._storages: dict[int, Any] = {id(tensor.untyped_storage()): tensor.untyped_storage() for tensor in existing}

    def restart_peak(self) -> int:
        """The peak so far; the next one counts from what is live now."""
        peak, self.peak = self.peak, self.live
        return peak

    def _release(self, key: int, size: int) -> None:
        self.live -= size
        del self._storages[key]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is GROUPED_MM and isinstance(args[0], FakeTensor):
            result = _grouped_product(*args[:3], **(kwargs or {}))
        else:
            result = func(*args, **(kwargs or {}))
        self.ledger.note(func, args, result)
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, Tensor) and id(storage := tensor.untyped_storage()) not in self._storages:
                size = int(storage.nbytes())
                self._storages[id(storage)] = weakref.finalize(storage, self._release, id(storage), size)
                self.live += size
                if size > self.largest.bytes:
                    self.largest = Allocation(
                        size, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), _users_line()
                    )
        self.peak = max(self.peak, self.live)
        return result
