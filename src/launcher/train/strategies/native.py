"""What single, DDP and FSDP share: torch's own backward pass, and an optimizer over each rank's local tensors."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher.compat.torch import foreach_mul_, foreach_zero_
from launcher.models.blocks import block_matrices
from launcher.optimizers.base import Matrix
from launcher.render.deepspeed import SCALE_WINDOW
from launcher.run.checkpoints import Counters
from launcher.train.norm import sum_of_squares
from launcher.train.optimizer import (
    TrainedTensor,
    give_moments,
    make_optimizer,
    opaque_state,
    set_learning_rate,
    set_update_count,
)
from launcher.train.strategies.base import Reader, Strategy, Update


class Native(Strategy):
    """The base of the strategies that need no DeepSpeed. It clips and scales the loss itself."""

    scale, good_steps = 1.0, 0

    def start_optimizer(self) -> None:
        # Plain tensors that share memory with the parameters: fused and 8-bit AdamW then work on shards too.
        self.parameters = self.trainable()
        self.locals = {name: self.local(parameter).detach() for name, parameter in self.parameters.items()}
        held = [self.for_optimizer(name, tensor) for name, tensor in self.locals.items() if tensor.numel()]
        self.optimizer = make_optimizer(self.train, held or [TrainedTensor(torch.zeros(1), 1)])
        self.moments: dict[str, Tensor] = {}
        chosen = self.train.chosen_optimizer
        self.matrices = block_matrices(self.root.model, self.shapes) if chosen.matrix_moments else []
        dtype = torch.float32 if self.plan.precision == "fp32" else torch.bfloat16
        chosen.take_matrices(self.optimizer, [self._matrix(name) for name in self.matrices], dtype)

    def _matrix(self, name: str) -> Matrix:
        parameter, shard = self.parameters[name], self.locals[name]
        if not isinstance(parameter, DTensor):
            return Matrix(shard, slice(None), lambda whole: whole)
        first = self.group.rank % self.mesh.shard * -(-len(parameter) // self.mesh.shard)
        layout = parameter.device_mesh, parameter.placements

        def gather(own: Tensor) -> Tensor:
            return DTensor.from_local(own, *layout, shape=parameter.shape, stride=parameter.stride()).full_tensor()

        return Matrix(shard, slice(first, first + len(shard)), gather)

    def _make_moments(self) -> None:
        """Laid out like the parameters, so that a checkpoint can be written from and read into them directly."""
        for name, parameter in self.parameters.items():
            kinds = self.train.chosen_optimizer.matrix_moments if name in self.matrices else self.moment_names
            moments: dict[str, Any] = {kind: torch.zeros_like(parameter) for kind in kinds}
            self.moments |= {f"{kind}.{name}": moment for kind, moment in moments.items()}
            if (tensor := self.locals[name]).numel():
                give_moments(self.optimizer, tensor, {kind: self.local(each) for kind, each in moments.items()})

    def syncing(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def clear_gradients(self) -> None:
        # Kept, so that memory use does not depend on how many micro-batches a step has.
        if gradients := [each.grad for each in self.parameters.values() if each.grad is not None]:
            foreach_zero_(gradients)

    def accumulate(self, batch: Any, weight: float, last: bool) -> dict[str, Tensor]:
        with self.syncing(last):
            sums: dict[str, Tensor] = self.module(batch)
            # DDP and FSDP average over ranks, so times their number gives the sum.
            (sums["loss"] * (weight * self.group.size * self.scale)).backward()
        return sums

    @torch.no_grad()
    def update(self, sums: Tensor, lr: float) -> Update:
        gradients = []
        for name, parameter in self.parameters.items():
            if (tensor := self.locals[name]).numel():
                tensor.data = self.local(parameter)  # FSDP may have moved its shard
                # A parameter that this step did not use still decays, as it does under ZeRO's flat buffers.
                tensor.grad = torch.zeros_like(tensor) if parameter.grad is None else self.local(parameter.grad)  # type: ignore[arg-type]
                gradients.append(tensor.grad)
        squares = sums.new_zeros(1)
        if gradients:  # each replica holds the same shards, and must not count them again
            squares += sum_of_squares(gradients).to(sums.device) * self.plan.shard_size / self.group.size
        *totals, squared_norm = self.group.sum_tensor(torch.cat([sums, squares]))  # the step's one wait for the device
        norm = math.sqrt(squared_norm) / self.scale

        if math.isfinite(norm) and math.isfinite(totals[0]):
            factor = min(1.0, self.train.clip / (norm + 1e-6) if self.train.clip else 1.0) / self.scale
            if factor != 1 and gradients:
                foreach_mul_(gradients, factor)
            if self.moment_names and not self.moments:
                self._make_moments()
            set_learning_rate(self.optimizer, lr)
            self.optimizer.step()
        self._adjust_scale(math.isfinite(norm))
        self.optimizer.zero_grad()
        self.clear_gradients()
        return Update(totals, norm)

    def _adjust_scale(self, finite: bool) -> None:
        """The same rule as DeepSpeed's, with the settings of `ds_config.json`."""
        if self.plan.precision == "fp16":
            self.good_steps = self.good_steps + 1 if finite else 0
            self.scale *= 0.5 if not finite else 2.0 if self.good_steps % SCALE_WINDOW == 0 else 1.0

    def optimizer_elements(self) -> int:
        return sum(tensor.numel() for tensor in self.locals.values())

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {f"weights.{name}": each.detach() for name, each in self.parameters.items()}
        return state | self.moments | opaque_state(self.optimizer, self.train, self.group.rank % self.mesh.shard)

    def restore(self, read: Reader, weights_only: bool) -> None:
        read({key: each for key, each in self.state().items() if key.startswith("weights.") or not weights_only})

    def set_counters(self, counters: Counters) -> None:
        set_update_count(self.optimizer, counters.updates)
        self.scale, self.good_steps = counters.loss_scale, counters.good_steps

    def loss_scale(self) -> float:
        return self.scale
