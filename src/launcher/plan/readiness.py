"""Whether this installation and these nodes can start a plan. It is settled before any download or wait in a queue."""

import os
import shlex
import sys
from collections.abc import Sequence

from launcher.errors import Refusal
from launcher.hardware.cards import Card
from launcher.hardware.host import AMPLE_SHARED_BYTES, SHARED_MEMORY_FIX
from launcher.hardware.inventory import Inventory
from launcher.hardware.torch_builds import Build, suitable_build
from launcher.spec.schema import Spec
from launcher.units import MIB, size

# An estimate of NCCL's buffers between cards that lack peer-to-peer. Docker's default of 64 MiB then serves two ranks.
_SHARED_BYTES_PER_RANK = 30 * MIB


def installed_torch() -> Build:
    import torch

    from launcher.compat.torch import compiled_architectures

    return Build(torch.__version__, torch.version.cuda, tuple(compiled_architectures() if torch.version.cuda else ()))


def check_torch(cards: Sequence[Card]) -> None:
    if not cards:
        return
    installed = installed_torch()
    driver_cuda = min((card.driver_cuda for card in cards if card.driver_cuda), default=None)
    if installed.cuda is None:
        problem = "was built without CUDA"
    elif not installed.runs_under(driver_cuda):
        problem = f"is built for CUDA {installed.cuda}, and the driver goes up to CUDA {driver_cuda}"
    elif card := next((card for card in cards if not installed.runs_on(card.capability)), None):
        problem = f"has no code for the {card.name} (compute capability {card.capability[0]}.{card.capability[1]})"
    else:
        return
    if build := suitable_build([card.capability for card in cards], driver_cuda):
        fixes = [
            f"Run: {shlex.quote(sys.executable)} -m pip install {build.pip_arguments}",
            f"Or, in a clone: make install TORCH={build.name}",
        ]
    else:
        fixes = ["No build suits all these cards under this driver. Update it, or choose cards with hardware.gpu_ids."]
    raise Refusal(f"torch {installed.version} {problem}.", *fixes, "To train on the CPU instead, use hardware=cpu.")


def shared_memory_warnings(spec: Spec, inventory: Inventory) -> list[str]:
    """The GPUs of a node talk through /dev/shm, and NCCL dies of a bus error when that is full."""
    if str(spec.hardware.env.get("NCCL_SHM_DISABLE", os.environ.get("NCCL_SHM_DISABLE"))) in ("1", "True"):
        return []
    for node in inventory.nodes:
        if len(node.cards) > 1 and node.shared_bytes is not None and node.shared_bytes < AMPLE_SHARED_BYTES:
            found = f"/dev/shm has {size(node.shared_bytes)} free" + (f" on {node.host}" if node.host else "")
            if spec.memory.must_fit and node.shared_bytes < node.ranks * _SHARED_BYTES_PER_RANK:
                raise Refusal(
                    f"{found}, too little for NCCL between {node.ranks} GPUs.",
                    SHARED_MEMORY_FIX,
                    "Or take a slower path with hardware.env.NCCL_SHM_DISABLE=1.",
                    "To try it anyway: memory.must_fit=false.",
                )
            return [f"{found}, which NCCL may use up. {SHARED_MEMORY_FIX}"]
    return []
