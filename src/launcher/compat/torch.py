"""torch's private names. Each can go once torch has a public one, unless it says otherwise."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

# The planner runs a pass on tensors that have a shape and no memory, and watches each operator.
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# A task's batch may hold its tensors in any nesting of containers.
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# One kernel for a list of tensors. A loop would launch one for each parameter.
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_

# The product of two FP8 matrices. `functional.scaled_mm` is public, and has no kernel for a CPU.
scaled_mm = torch._scaled_mm

# Its shape rule for fake tensors takes only bf16, so the planner has its own. It can go when the rule takes fp32.
GROUPED_MM = torch.ops.aten._grouped_mm.default


def version_of(tensor: Tensor) -> int:
    """Rises with each change in place. Offloading must notice a block that changes its input."""
    return tensor._version


def is_persistent_buffer(module: nn.Module, name: str) -> bool:
    """`state_dict` would tell too, but under ZeRO-3 and FSDP it touches the sharded parameters."""
    return name not in module._non_persistent_buffers_set


def set_members(module: nn.Module, members: dict[str, object]) -> None:
    """On a shallow copy of a module, which `setattr` would change together with the original. It has no parameters."""
    kept = {name: child for name, child in module._modules.items() if name not in members}
    vars(module).update(members, _parameters={}, _modules=kept)


def process_groups() -> Iterable[dist.ProcessGroup]:
    """All of them, with those that FSDP and DeepSpeed make for themselves, so that their time limits can be set."""
    return dist.distributed_c10d._world.pg_map


def compiled_architectures() -> list[str]:
    """Of a CUDA build. It can go when `torch.cuda.get_arch_list` answers on a machine with no card."""
    return (torch._C._cuda_getArchFlags() or "").split()
