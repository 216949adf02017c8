"""What is to be trained, as far as memory goes: its parameters by unit, and a traced pass at any size."""

import copy
import logging
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.compat.torch import FakeTensorMode, tree_map_only
from launcher.data.schema import DataFacts
from launcher.errors import Refusal
from launcher.models.blocks import find_blocks, trained_blocks
from launcher.models.experts import fused_experts
from launcher.models.forward import restoring_forwards
from launcher.models.loading.place import DTYPES, Placement
from launcher.models.stored_formats import quantized_as
from launcher.models.with_loss import ModelWithLoss
from launcher.plan.estimate.known_values import KnownValues
from launcher.plan.estimate.sampling import SamplingLoad
from launcher.plan.estimate.trace import NO_TRACE, Trace, trace_pass
from launcher.plan.schema import ModelFacts
from launcher.plan.skeleton import RepeatedBlock, Unit, make_fake, measure_unit, traced_format
from launcher.spec.schema import Precision, Spec
from launcher.transforms import Transforms
from launcher.transforms.base import Settings
from launcher.user_code import describe_error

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
    in_lockstep: bool = False
    """Whether every micro-batch must call the model's towers."""


class Workload(ABC):
    """A task's model of fake tensors, which the planner measures and runs passes on. Each kind of task has a subclass.

    The attributes' defaults are for a model of which nothing more is known.
    """

    longest: int
    """The largest example, and so the smallest micro-batch."""
    width = heads = 0
    """The hidden size, and the fewest attention heads of any layer."""
    packing = chunked_loss = is_recurrent = False
    context_fault: str | None = "the task has its own attention"
    """Why sequences cannot be split over ranks."""
    expert_fault: str | None = "the model has no fused experts that it could split"
    """Why experts cannot be split over ranks."""
    lockstep_fault: str | None = None
    """Why ranks cannot call its towers in lockstep."""
    kept_format: str | None = None
    """The checkpoint's own quantised format, where its weights are held in that."""
    needs_values = False
    """Whether its shapes follow from its inputs' values, so that it is traced on real inputs."""
    input_bytes = 0
    """Of a micro-batch's decoded images and audio, once one has been traced."""
    sizes_are_tokens = False
    """Otherwise nothing is known of how many keep a device busy."""
    sequences: int | None = None
    """In an example, where `data.max_length` limits each. A refusal then names the length that would fit."""
    examples_a_row = 1
    """Where a step's passes run each of a row's texts by itself."""
    sampled_tokens = 0
    """Of `longest`, those that a sampler adds."""
    smaller_methods: Sequence[str] = ()
    """To suggest when it does not fit."""
    converted_bytes = 0
    """Weights that each rank holds in host RAM while it loads."""
    result_bytes = 0
    """What the result takes on disk, where it is a whole model."""
    writing_bytes = 0
    """The host RAM that writing and proving it needs."""
    proof_bytes = 0
    """Weights that stock libraries convert as they load it. They go to disk as far as RAM is short."""

    def __init__(self, name: str, spec: Spec, precision: Precision, data: DataFacts | None) -> None:
        self.name, self.spec, self.precision, self.data = name, spec, precision, data
        self.dtype = DTYPES[precision]
        # For the plan, which shows them.
        self.reasons: dict[str, str] = {}
        self.assumptions: list[str] = []
        self.warnings: list[str] = []
        self.gpu_warnings: list[str] = []
        self.variations: list[str] = []
        self.traceable = True
        self.shortened_from: Workload | None = None
        self._traces: dict[tuple[Pass, int], Trace] = {}

    @abstractmethod
    def build(self) -> nn.Module:
        """The model as the task builds it, on the meta device if it can be."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor | dict[str, Tensor]: ...

    @abstractmethod
    def worst_batch(self, wanted: Pass) -> Any:
        """The fullest micro-batch that one rank could get. It also sets the model up for that pass."""

    @abstractmethod
    def tokenwise(self) -> Sequence[nn.Module]:
        """The modules of `model` that tiling splits."""

    @property
    @abstractmethod
    def tiling_fault(self) -> str | None:
        """Why they cannot be tiled."""

    @abstractmethod
    def activation_advice(self) -> Iterator[str]:
        """For a refusal where activations are what does not fit: what else could shrink them, or why it cannot."""

    def smaller_inputs(self) -> Iterator[dict[str, Any]]:
        """Changes to the data that might make it fit, the mildest first."""
        return iter(())

    @property
    def fusions(self) -> Sequence[str]:
        """Those that the model has a use for."""
        return ()

    @property
    def has_fp8_layers(self) -> bool:
        return False

    def sampling(self, device_type: str) -> SamplingLoad | None:
        """Where the model generates what it trains on."""
        return None

    @property
    def frozen_model_bytes(self) -> int | None:
        """Of a teacher, whole."""
        return None

    def transform_settings(self) -> Settings:
        """What is applied once. Each trace adds tiling if it needs it, and `Trace` prices any checkpointing."""
        quantized = traced_format(quantized_as(self.spec, self.kept_format))
        return Settings(_CPU, self.dtype, quantized=quantized, fp8=self.spec.speed.fp8)

    @cached_property
    def _mode(self) -> FakeTensorMode:
        logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)  # a failed trace is reported once
        return FakeTensorMode(allow_non_fake_inputs=True)

    @cached_property
    def model(self) -> nn.Module:
        """Transformed and placed by the code that the workers use."""
        transforms = Transforms(self.transform_settings())
        with warnings.catch_warnings(action="ignore"):
            model = self.build()
            transforms.apply(model)
        with self._mode:
            make_fake(model)
            placement = Placement(_CPU, self.dtype, self.dtype, transforms.convert, from_files=False)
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
    def expert_layers(self) -> list[Any]:
        """Each block's fused experts. Once traced, each knows the `routed_width`: the values that a token sends it."""
        return [each for block in self._blocks.values() for each in fused_experts(block).values()]

    def units_of(self, part: str) -> list[Unit]:
        """Those of one of the model's children."""
        own = [unit for name, unit in zip(self._blocks, self.blocks, strict=True) if name.startswith(f"{part}.")]
        inside = {module for block in set(self._blocks.values()) for module in block.modules()}
        return [*own, measure_unit([each for each in self.model.get_submodule(part).modules() if each not in inside])]

    @cached_property
    def facts(self) -> ModelFacts:
        width = self.dtype.itemsize
        return ModelFacts(
            name=self.name,
            parameters=sum(unit.trained + unit.frozen for unit in self.units),
            trainable=sum(unit.trained for unit in self.units),
            blocks=len(trained_blocks(self._blocks)),
            block_classes=tuple(dict.fromkeys(type(block).__name__ for block in self._blocks.values())),
            largest_block=max(unit.trained + unit.frozen_bytes // width for unit in self.blocks or [self.root]),
            smallest_micro_batch=self.longest,
            teacher_bytes=self.frozen_model_bytes,
            can_tile=not self.tiling_fault,
        )

    def with_longest(self, tokens: int) -> "Workload":
        """It shares this one's model and traces."""
        other = copy.copy(self)
        other.longest = tokens
        return other

    def shortened(self, tokens: int) -> "Workload":
        """To search over lengths. Where memory is linear in them, traces are interpolated, which errs a little high."""
        other = self.with_longest(tokens)
        other.shortened_from = self if self.packing else None
        return other

    def trace(self, wanted: Pass) -> Trace:
        whole = self.shortened_from
        if whole and wanted.tokens > _LINEAR_FROM:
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
        batch = self.worst_batch(wanted)
        root = ModelWithLoss(self.loss, self.model, _CPU, self.dtype).train()
        tiling = Transforms(Settings(_CPU, self.dtype, tiled=self.tokenwise() if wanted.tiled else ()))
        with self._mode, restoring_forwards(self.model), warnings.catch_warnings(action="ignore"):
            tiling.apply(self.model)
            for parameter in root.parameters():
                if parameter.requires_grad:
                    held = torch.float32 if wanted.on_masters else self.dtype
                    parameter.grad, parameter.data = None, parameter.data.to(held)

            def stand_in(real: Tensor) -> Tensor:
                return real.clone() if self.needs_values else torch.empty(real.shape, dtype=real.dtype)

            blocks, make_batch = self._blocks, partial(tree_map_only, Tensor, stand_in, batch)
            with KnownValues() if self.needs_values else nullcontext():
                return trace_pass(root, make_batch, trained_blocks(blocks), list(blocks.values()), self.needs_values)


@dataclass(frozen=True)
class Facts:
    """All that the planner knows of the model and the data, fetched before it starts."""

    workload: Callable[[Spec, Precision], Workload]
    """For the recipe, or for a variant of it that might fit better."""
    model_type: str | None = None
    assumptions: tuple[str, ...] = ()
    rows: int | None = None
    """Of the data, where it was counted and not tokenised."""
