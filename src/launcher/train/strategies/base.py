"""What the loop asks of a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.models.loading.place import DTYPES
from launcher.models.with_loss import ModelWithLoss, to_device
from launcher.plan.schema import Plan
from launcher.run.checkpoints import Counters
from launcher.run.folder import RunFolder
from launcher.train.group import Group
from launcher.train.optimizer import TrainedTensor

Reader = Callable[[dict[str, Tensor]], None]
"""Fills tensors in place from a checkpoint, by key. A sharded tensor gets its own part."""


class Update(NamedTuple):
    """The outcome of one optimizer step."""

    totals: list[float]
    """The step's sums over all ranks, the loss first."""
    grad_norm: float
    """If it or the loss is not finite, the weights were left alone."""


class Strategy(ABC):
    """How ranks share a model: it wraps it, runs the backward pass, reduces the gradients and steps the optimizer.

    Loading calls `adopt`, then `shard` for each block, then `wrap`. A step calls `accumulate` for each micro-batch, and
    then `update`. Every rank makes the same calls.
    """

    module: Any
    """The model and its loss, wrapped."""
    optimizer: torch.optim.Optimizer
    packs_bytes = False
    """Whether quantised weights are held as bytes, rather than viewed as floats."""

    def __init__(self, plan: Plan, group: Group, folder: RunFolder) -> None:
        self.plan, self.group, self.folder = plan, group, folder
        self.train, self.mesh = plan.spec.train, plan.mesh
        self.moment_names = self.train.chosen_optimizer.moments
        self.compute_dtype = DTYPES[plan.precision]
        self.trained_dtype = torch.bfloat16 if plan.precision == "bf16_pure" else torch.float32
        self.shapes: dict[str, torch.Size] = {}
        """Of each trainable parameter, whole."""

    def adopt(self, root: ModelWithLoss, may_skip_parameters: bool) -> None:
        """Called before any of the model is placed."""
        self.root, self.may_skip_parameters = root, may_skip_parameters
        self.shapes = {name: each.shape for name, each in root.model.named_parameters() if each.requires_grad}
        tables = {module.weight for module in root.model.modules() if isinstance(module, nn.Embedding)}
        self.embeddings = {name for name, each in root.model.named_parameters() if each in tables}

    def for_optimizer(self, name: str, tensor: Tensor) -> TrainedTensor:
        lr_ratio = self.plan.spec.lora.b_lr_ratio if ".lora_B." in name else 1.0
        return TrainedTensor(tensor, len(self.shapes[name]), name in self.embeddings, lr_ratio)

    def shard(self, block: nn.Module) -> None:  # noqa: B027
        """Called for each block as soon as it is on the device."""

    @abstractmethod
    def wrap(self) -> None:
        """Called when the whole model is placed. Sets `module` and makes the optimizer."""

    @abstractmethod
    def accumulate(self, batch: Any, weight: float, last: bool) -> dict[str, Tensor]:
        """Add the gradient of `weight` times the batch's loss. Over ranks, gradients are summed."""

    @abstractmethod
    def update(self, sums: Tensor, lr: float) -> Update:
        """Clip the gradients, step the optimizer and clear them."""

    def evaluate(self, batch: Any) -> dict[str, Tensor]:
        with torch.no_grad():
            sums: dict[str, Tensor] = self.module(batch)
        return sums

    @contextmanager
    def computing(self, function: Callable[[Any, Any], Tensor]) -> Iterator[Callable[[Any], Tensor]]:
        """Yields what gives `function(model, batch)` for a batch on the host, with no gradient.

        The function takes the place of the loss, so that sharded weights are gathered as in any pass.
        """

        def as_loss(model: Any, batch: Any) -> dict[str, Tensor]:
            values = function(model, batch)
            return {"loss": values.new_zeros(()), "values": values}

        loss, self.root.loss = self.root.loss, as_loss
        self.module.eval()
        try:
            yield lambda batch: self.evaluate(to_device(batch, self.group.device.torch))["values"]
        finally:
            self.root.loss = loss
        self.end_evaluation()
        self.module.train()

    def end_evaluation(self) -> None:  # noqa: B027
        """Let go of what forward passes without a backward pass left gathered."""

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.root.model.named_parameters() if name in self.shapes}

    def local(self, parameter: nn.Parameter) -> Tensor:
        """The part of a parameter that this rank holds."""
        return parameter

    def whole(self, parameter: nn.Parameter) -> Tensor:
        """All of a parameter, on the device and as a pass computes with it. Only what must be copied is."""
        return parameter.detach().to(self.compute_dtype if parameter.requires_grad else parameter.dtype)

    @abstractmethod
    def measured_name(self) -> str:
        """Which strategy the live objects really amount to."""

    @abstractmethod
    def optimizer_elements(self) -> int:
        """How many weights this rank's optimizer updates."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """This rank's part of a checkpoint: `weights.NAME`, and the same for each moment, such as `exp_avg.NAME`."""

    @abstractmethod
    def restore(self, read: Reader, weights_only: bool) -> None:
        """The optimizer has taken a step before, so its state exists."""

    @abstractmethod
    def set_counters(self, counters: Counters) -> None:
        """The optimizer's step count and the loss scale."""

    @abstractmethod
    def loss_scale(self) -> float: ...
