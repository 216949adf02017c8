"""What a fusion is, how its kernels are compiled, and how it is compared with the plain path."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from launcher.compat.torch import set_members
from launcher.errors import first_line

Trial = Callable[[], Sequence[Tensor]]
"""Runs the model's own code on made-up inputs, and returns the outputs and gradients."""

TRIAL_TOKENS = {"cuda": 4096, "cpu": 48}
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.03, torch.float16: 0.01}  # fp32 may be TF32
_TIMED_RUNS, _NOISE = 5, 1.05


def device_seconds(trial: Trial, device: torch.device) -> float:
    """The device's own time. In a real pass, the host queues these kernels while the large products run."""
    if device.type != "cuda":
        started = time.perf_counter()
        trial()
        return time.perf_counter() - started
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    busy = torch.ones(2**25, device=device)
    for _ in range(32):  # so that the host gets ahead
        busy.neg_()
    start.record()
    trial()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


class Fusion(ABC):
    """Replaces a run of small kernels. It is attached while off, and `prove` switches it on if it matches them."""

    name: ClassVar[str]
    compiles: ClassVar[bool] = True
    on = False

    @abstractmethod
    def attach(self, model: Any) -> bool:
        """Make the `LanguageModel` follow `on`, before it is placed. Returns whether it has anything of the kind."""

    @abstractmethod
    def trials(self, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]: ...

    def _run(self, trial: Trial, on: bool) -> Sequence[Tensor]:
        self.on = on
        return trial()

    def _fault(self, trial: Trial, device: torch.device, dtype: torch.dtype, timed: bool) -> str | None:
        for fused, plain in zip(self._run(trial, True), self._run(trial, False), strict=True):
            error = float(
                (fused.detach().float() - plain.detach()).norm() / plain.detach().float().norm().clamp(min=1e-20)
            )
            if not error <= _TOLERANCE[dtype]:  # also if it is NaN
                return f"it differs from the plain path by {error:.1%}"
        if timed:
            ours, theirs = (
                min(device_seconds(partial(self._run, trial, on), device) for _ in range(_TIMED_RUNS))
                for on in (True, False)
            )
            if ours > theirs * _NOISE:
                return f"it takes {ours / theirs:.2f} times as long as the plain path"
        return None

    def prove(self, device: torch.device, dtype: torch.dtype, timed: bool) -> str | None:
        """Switch it on, or say why not."""
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                faults = (self._fault(trial, device, dtype, timed) for trial in self.trials(device, dtype))
                fault = next(filter(None, faults), None)
        except Exception as error:  # a missing compiler, a card that Triton does not know: the plain path still works
            fault = f"it fails with {type(error).__name__}: {first_line(error)[:200]}"
        self.on = fault is None
        return fault


def differentiated(run: Callable[[], Any], leaves: Sequence[Tensor], dtype: torch.dtype) -> Trial:
    """A trial of `run` under autocast. The same gradient flows into it each time."""
    grad_outputs: list[Tensor] = []

    def trial() -> Sequence[Tensor]:
        mixed = dtype != torch.float32
        with torch.autocast(leaves[0].device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False):
            outputs = [found] if isinstance(found := run(), Tensor) else list(found)
        grad_outputs.extend(() if grad_outputs else map(torch.randn_like, outputs))
        return [*outputs, *torch.autograd.grad(outputs, leaves, grad_outputs)]

    return trial


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """For use outside autograd. Stripped of what would only make torch compile it again."""
    arguments = tuple(each.detach() if isinstance(each, Tensor) else each for each in arguments)
    with torch.autocast(arguments[0].device.type, enabled=False), torch.no_grad():
        return _compile(function)(*arguments)


def twin_of(module: nn.Module, **members: Any) -> Any:
    """Of the same class and settings, with other weights or layers, and no hooks. The module may be sharded or fake."""
    twin = copy.copy(module)
    set_members(twin, members)
    return twin
