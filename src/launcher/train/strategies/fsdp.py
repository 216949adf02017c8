"""FSDP2: weights, gradients and optimizer state sharded over all ranks, or under HSDP over each group of them."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from launcher.mesh import FSDP, HSDP
from launcher.plan.layout import fsdp_shards_bytes
from launcher.train.pinning import pin_in_place
from launcher.train.strategies.native import Native
from launcher.units import size


class Fsdp(Native):
    """torch's `fully_shard`, on each block and then on the root."""

    packs_bytes = fsdp_shards_bytes()

    @cached_property
    def _options(self) -> dict[str, Any]:
        plan, mesh, device = self.plan, self.mesh, self.group.device
        sizes = {"replicate": mesh.replicate, "shard": mesh.shard} if mesh.is_hybrid else {"shard": mesh.shard}
        return {
            "mesh": init_device_mesh(device.torch.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)),
            # Inputs are left to autocast, as under every other strategy.
            "mp_policy": MixedPrecisionPolicy(self.compute_dtype, self.trained_dtype, cast_forward_inputs=False),
            # `wrap` pins the shards. torch would round each up to a power of two, beyond the RAM that was planned.
            "offload_policy": CPUOffloadPolicy(pin_memory=False) if plan.offload == "all" else OffloadPolicy(),
        }

    def shard(self, block: nn.Module) -> None:
        fully_shard(block, **self._options)

    def wrap(self) -> None:
        self.module = fully_shard(self.root, **self._options)
        stacks: dict[str, list[FSDPModule]] = {}
        for name, block in self.root.model.named_modules():
            if isinstance(block, FSDPModule):
                stacks.setdefault(name.rpartition(".")[0], []).append(block)
        # The backward pass prefetches by itself; the forward pass only while the host is ahead of the device.
        for block, following in (pair for stack in stacks.values() for pair in pairwise(stack)):
            units: list[FSDPModule] = [
                each for each in cast(nn.Module, following).modules() if isinstance(each, FSDPModule)
            ]
            block.set_modules_to_forward_prefetch(units)
        self.start_optimizer()
        offloads = self.plan.offload == "all" and self.group.device.is_cuda
        if offloads and (refused := pin_in_place(map(self.local, self.root.parameters()))):
            told = f"The driver would not pin {size(refused)} of rank {self.group.rank}'s weights, so they move slower."
            self.folder.record_event("note", told)

    def syncing(self, last: bool) -> AbstractContextManager[Any]:
        # Putting off the reduce-scatter would keep whole gradients; putting off the all-reduce between groups is free.
        if self.mesh.is_hybrid:
            self.module.set_requires_all_reduce(last)
        return nullcontext()

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def end_evaluation(self) -> None:
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def local(self, parameter: nn.Parameter) -> Tensor:
        with torch.no_grad():
            return parameter.to_local() if isinstance(parameter, DTensor) else parameter

    def whole(self, parameter: nn.Parameter) -> Tensor:
        shards = super().whole(parameter).to(self.group.device.torch)
        return shards.full_tensor() if isinstance(shards, DTensor) else shards

    def measured_name(self) -> str:
        return self._name_of(list(self.root.parameters()))

    def _name_of(self, parameters: list[nn.Parameter]) -> str:
        meshes = {each.device_mesh.ndim if isinstance(each, DTensor) else 0 for each in parameters}
        if not isinstance(self.module, FSDPModule) or 0 in meshes:
            return "partly unsharded"
        return HSDP.name if meshes == {2} else FSDP.name
