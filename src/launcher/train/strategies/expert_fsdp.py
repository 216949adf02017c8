"""FSDP with expert parallelism. A rank never gathers the experts that other ranks of its group compute."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from launcher.models.experts import fused_experts
from launcher.parallel.experts import ExpertGroup
from launcher.train.strategies.base import Update
from launcher.train.strategies.fsdp import Fsdp


class ExpertFsdp(Fsdp):
    """Each layer's experts are split over a group, and FSDP shards each part over the ranks that have the same one.

    They stay whole tensors in a checkpoint. Their adapters are small, and are sharded with the rest of the block.
    """

    @cached_property
    def _expert_mesh(self) -> DeviceMesh:
        mesh = self.mesh
        sizes = {"replicate": mesh.replicate, "shard": mesh.shard // mesh.expert, "expert": mesh.expert}
        return init_device_mesh(self.group.device.torch.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def shard(self, block: nn.Module) -> None:
        across = self._expert_mesh["expert"]
        alike = self._expert_mesh[("replicate", "shard") if self.mesh.is_hybrid else "shard"]
        options: dict[str, Any] = self._options | {"mesh": alike}
        for experts in fused_experts(block).values():
            experts.expert_group = group = ExpertGroup(across.get_group())
            for name, whole in list(experts.named_parameters()):
                own = DTensor.from_local(whole.detach()[group.own(len(whole))].clone(), across, [Shard(0)])
                setattr(experts, name, nn.Parameter(own, whole.requires_grad))
            fully_shard(experts, **options)
        super().shard(block)

    def _spread(self) -> list[Any]:
        return [each for experts in fused_experts(self.root).values() for each in experts.parameters()]

    def update(self, sums: Tensor, lr: float) -> Update:
        with torch.no_grad():  # their gradients have the whole group's tokens, and were averaged over fewer ranks
            for parameter in self._spread():
                if parameter.grad is not None:
                    self.local(parameter.grad).div_(self.mesh.expert)
        return super().update(sums, lr)

    def measured_name(self) -> str:
        spread = self._spread()
        if not spread or any("expert" not in each.device_mesh.mesh_dim_names for each in spread):
            return "FSDP with every expert on each rank"
        return self._name_of([each for each in self.root.parameters() if id(each) not in set(map(id, spread))])
