"""Taking a card, or the CPU, and measuring its memory."""

import ctypes
import platform
import resource

import psutil
import torch

from launcher.errors import RunError
from launcher.hardware.nvml import visible_cards
from launcher.plan.readiness import check_torch
from launcher.plan.schema import Plan, RankPlan


def configure_cuda(tf32: bool) -> None:
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    # cuDNN's attention builds a kernel for each new length, which takes a hundred times as long as running it.
    torch.backends.cuda.enable_cudnn_sdp(False)


class Device:
    """This rank's card or CPU. Making it selects the card, and checks it against the plan."""

    def __init__(self, plan: Plan, mine: RankPlan) -> None:
        self.is_cuda = plan.device_type == "cuda"
        self.torch = torch.device("cuda", mine.local_rank) if self.is_cuda else torch.device("cpu")
        self.backend = "cpu:gloo,cuda:nccl" if self.is_cuda else "gloo"
        self._resident_at_start = 0
        torch.set_num_threads(plan.threads)
        if self.is_cuda:
            self._take_card(plan, mine)

    def _take_card(self, plan: Plan, mine: RankPlan) -> None:
        check_torch(visible_cards()[mine.local_rank : mine.local_rank + 1])
        needed, found = plan.ranks_per_node[mine.node], torch.cuda.device_count() if torch.cuda.is_available() else 0
        if found < needed:
            raise RunError(
                f"the plan needs {needed} GPUs on this node, and torch {torch.__version__} sees {found}.",
                "`launch doctor` checks the driver and the torch build.",
            )
        torch.cuda.set_device(self.torch)
        if plan.precision.startswith("bf16") and torch.cuda.get_device_capability(self.torch) < (8, 0):
            raise RunError(
                f"the plan is for bf16, which the {self.name} lacks.", "Plan again here: `launch resume RUN`."
            )
        configure_cuda(plan.spec.speed.tf32)

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch) if self.is_cuda else "CPU"

    @property
    def uuid(self) -> str | None:
        return f"GPU-{torch.cuda.get_device_properties(self.torch).uuid}" if self.is_cuda else None

    def start_measuring(self) -> None:
        self._resident_at_start = psutil.Process().memory_info().rss

    def peak_memory(self) -> tuple[int, str]:
        """The peak so far, and what it counts."""
        if self.is_cuda:
            return torch.cuda.max_memory_allocated(self.torch), "tensors"
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - self._resident_at_start
        return grown, "growth of resident memory, with mapped files and the allocator's cache"

    def release_cache(self) -> None:
        if self.is_cuda:
            torch.cuda.empty_cache()
        elif platform.libc_ver()[0] == "glibc":  # which `ALLOCATOR_SETTINGS` tells to keep what is freed
            ctypes.CDLL(None).malloc_trim(0)
