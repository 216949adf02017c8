"""What is to be trained, as far as memory goes: its parameters by unit, and a traced pass at any size."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from launcher.data.schema import DataFacts
from launcher.errors import Refusal
from launcher.models.blocks import find_blocks, trained_blocks
from launcher.models.place import DTYPES, Placement
from launcher.models.tiles import tiled
from launcher.plan.estimate.trace import NO_TRACE, Trace, trace_pass
from launcher.plan.schema import ModelFacts
from launcher.plan.skeleton import RepeatedBlock, Unit, measure_unit, traced_format
from launcher.spec.schema import Precision, Spec
from launcher.tasks.own import describe_error
from launcher.tasks.root import Loss, ModelWithLoss

_CPU = torch.device("cpu")
_LONGEST_RECURRENCE = 2048
_LINEAR_FROM = 2048  # tokens. By then a chunked loss has levelled off


class Pass(NamedTuple):
    """What decides a trace."""

    tokens: int
    """On one device."""
    on_masters: bool
    context: int = 1
    tiled: bool = False
    flash: bool = False
    fused: tuple[str, ...] = ()


@dataclass
class Workload:
    name: str
    method: str
    precision: Precision
    build: Callable[[FakeTensorMode], nn.Module]
    loss: Loss
    worst_batch: Callable[[Any, Pass, int], Any]
    """From the model, the pass and the largest example's size to the fullest micro-batch that one rank could get."""
    longest: int
    """The largest example, and so the smallest micro-batch."""
    data: DataFacts | None
    tokenwise: Callable[[Any], Sequence[nn.Module]]
    is_language_model: bool = False
    width: int = 0
    heads: int = 0
    is_recurrent: bool = False
    context_fault: str | None = "the task has its own attention"
    mlp_fault: str | None = None
    """Why the modules that `tokenwise` names cannot be tiled."""
    packing: bool = False
    chunked_loss: bool = False
    converted_bytes: int = 0
    """Weights that each rank holds in host RAM while it loads."""
    result_bytes: int = 0
    """What the result takes on disk, where it is a whole model."""
    writing_bytes: int = 0
    """The host RAM that writing and proving it needs."""
    proof_bytes: int = 0
    """Weights that stock libraries convert as they load it. They go to disk as far as RAM is short."""
    reasons: dict[str, str] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    gpu_warnings: list[str] = field(default_factory=list)
    variations: list[str] = field(default_factory=list)
    traceable: bool = True
    shortened_from: "Workload | None" = None
    _traces: dict[tuple[Pass, int], Trace] = field(default_factory=dict)

    @cached_property
    def _mode(self) -> FakeTensorMode:
        logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)  # a failed trace is reported once
        return FakeTensorMode(allow_non_fake_inputs=True)

    @cached_property
    def model(self) -> nn.Module:
        dtype = DTYPES[self.precision]
        with warnings.catch_warnings(action="ignore"):
            model = self.build(self._mode)
        with self._mode:
            placement = Placement(_CPU, dtype, dtype, traced_format(self.method), from_files=False)
            placement.apply(model, list(find_blocks(model).values()), lambda *_: None)
        return model

    @cached_property
    def _blocks(self) -> dict[str, nn.Module]:
        """A repeated block is listed as the block that it stands for."""
        real = find_blocks(self.model)
        return {
            name: module.original if isinstance(module, RepeatedBlock) else module
            for name, module in self.model.named_modules()
            if name in real or isinstance(module, RepeatedBlock)
        }

    @cached_property
    def blocks(self) -> list[Unit]:
        measured = {block: measure_unit(list(block.modules())) for block in set(self._blocks.values())}
        return [measured[block] for block in self._blocks.values()]

    @cached_property
    def root(self) -> Unit:
        inside = {module for block in set(self._blocks.values()) for module in block.modules()}
        return measure_unit([module for module in self.model.modules() if module not in inside])

    @property
    def units(self) -> list[Unit]:
        return [*self.blocks, self.root]

    @cached_property
    def facts(self) -> ModelFacts:
        width = DTYPES[self.precision].itemsize
        return ModelFacts(
            name=self.name,
            parameters=sum(unit.trained + unit.frozen for unit in self.units),
            trainable=sum(unit.trained for unit in self.units),
            blocks=len(trained_blocks(self._blocks)),
            block_classes=tuple(dict.fromkeys(type(block).__name__ for block in self._blocks.values())),
            largest_block=max(unit.trained + unit.frozen_bytes // width for unit in self.blocks or [self.root]),
            smallest_micro_batch=self.longest,
            can_tile=not self.tiling_fault,
        )

    @cached_property
    def tiling_fault(self) -> str | None:
        unnamed = (
            "the model's blocks have no MLP of their own" if self.is_language_model else "Task.tokenwise names none"
        )
        return self.mlp_fault or (None if self.tokenwise(self.model) else unnamed)

    @property
    def fusions(self) -> list[str]:
        """Those that the model has a use for."""
        return list(self.model.fusions) if self.is_language_model else []  # type: ignore[arg-type]

    def with_longest(self, tokens: int) -> "Workload":
        """It shares this one's model and traces."""
        (other := copy.copy(self)).longest = tokens
        return other

    def shortened(self, tokens: int) -> "Workload":
        """To search over lengths. Where memory is linear in them, traces are interpolated, which errs a little high."""
        other = self.with_longest(tokens)
        other.shortened_from = self if self.packing else None
        return other

    def trace(self, wanted: Pass) -> Trace:
        if (whole := self.shortened_from) and wanted.tokens > _LINEAR_FROM:
            most = math.ceil(whole.longest / wanted.context)
            short = whole.with_longest(_LINEAR_FROM * wanted.context).trace(wanted._replace(tokens=_LINEAR_FROM))
            share = (wanted.tokens - _LINEAR_FROM) / (most - _LINEAR_FROM)
            return short.towards(whole.trace(wanted._replace(tokens=most)), share, chunked=False)
        if self.is_recurrent and self.packing and self.longest > _LONGEST_RECURRENCE:
            # Such layers loop over an example's tokens, so tracing them would take ever longer.
            short = self.with_longest(_LONGEST_RECURRENCE).trace(wanted._replace(tokens=_LONGEST_RECURRENCE))
            return short.times(wanted.tokens / _LONGEST_RECURRENCE)
        key = wanted, self.longest
        if self.traceable and key not in self._traces:
            try:
                self._traces[key] = self._run(wanted)
            except Refusal as refusal:
                raise Refusal(refusal.problem, *refusal.details) from None  # nothing has started, so no RunError
            except Exception as error:  # above all, code that branches on a tensor's values
                self.traceable = False
                self.warnings.append(
                    f"The forward pass cannot be traced ({describe_error(error)}), so activations are not counted. "
                    "The trial step before step 1 will show whether it fits."
                )
        return self._traces[key] if self.traceable else NO_TRACE

    def _run(self, wanted: Pass) -> Trace:
        dtype, batch = DTYPES[self.precision], self.worst_batch(self.model, wanted, self.longest)
        root = ModelWithLoss(self.loss, self.model, _CPU, dtype).train()
        mlps = self.tokenwise(self.model) if wanted.tiled else ()
        with self._mode, tiled(mlps), warnings.catch_warnings(action="ignore"):
            for parameter in root.parameters():
                if parameter.requires_grad:
                    held = torch.float32 if wanted.on_masters else dtype
                    parameter.grad, parameter.data = None, parameter.data.to(held)

            def fake_batch() -> Any:
                return tree_map_only(Tensor, lambda real: torch.empty(real.shape, dtype=real.dtype), batch)

            return trace_pass(root, fake_batch, trained_blocks(self._blocks), list(self._blocks.values()))


@dataclass(frozen=True)
class Facts:
    """All that the planner knows of the model and the data, fetched before it starts."""

    workload: Callable[[Spec, Precision], Workload]
    """For the recipe, or for a variant of it that might fit better."""
    model_type: str | None = None
    assumptions: tuple[str, ...] = ()
    rows: int | None = None
    """Of the data, where it was counted and not tokenised."""
