"""The environment variables that a plan's workers need."""

import os
import re

from launcher.errors import Refusal
from launcher.hardware import host
from launcher.hardware.inventory import Inventory
from launcher.redact import is_secret_name
from launcher.spec.schema import Spec
from launcher.units import GIB

# Set by whichever launcher starts the workers. Left over from another job, they would override the plan.
LAUNCHER_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(ACCELERATE|FSDP|PET|TORCHELASTIC)_\w+|LAUNCH_SUPERVISOR"
    r"|PMI_(RANK|SIZE)|(OMPI|MV2)_COMM_WORLD_\w+|MPI_LOCAL(RANKID|NRANKS)"  # from srun or mpirun; accelerate reads them
)
_ASSUMED_CORES_PER_RANK = 4
ALLOCATOR_SETTINGS = {
    "cuda": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    # glibc would hand each large tensor back to the kernel, and fault its pages in again for the next.
    "cpu": {"MALLOC_MMAP_THRESHOLD_": str(GIB), "MALLOC_TRIM_THRESHOLD_": str(GIB)},
}


def worker_threads(spec: Spec, inventory: Inventory) -> int:
    """The user's `OMP_NUM_THREADS`, or an equal share of a node's cores."""
    exported = os.environ.get("OMP_NUM_THREADS") if inventory.at_hand else None
    if asked := str(spec.hardware.env.get("OMP_NUM_THREADS", exported or "")):
        outermost = asked.partition(",")[0].strip()
        if not (outermost.isascii() and outermost.isdigit() and int(outermost)):
            raise Refusal(f"OMP_NUM_THREADS is {asked!r}, which is no number of threads.", "Unset it, or give one.")
        return int(outermost)
    first = inventory.nodes[0]
    return max(1, first.cores // first.ranks) if first.cores else _ASSUMED_CORES_PER_RANK


def worker_environment(spec: Spec, inventory: Inventory) -> dict[str, str]:
    hardware = spec.hardware
    environment = {"DS_ACCELERATOR": inventory.device_type, **ALLOCATOR_SETTINGS[inventory.device_type]}
    if inventory.device_type == "cuda":
        environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        if inventory.at_hand and host.is_wsl():  # where the driver fails to map expandable segments
            environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:False"
        cards = inventory.nodes[0].cards
        if inventory.at_hand and not inventory.nodes[0].host:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid or card.index for card in cards)
        elif hardware.gpu_ids or len(hardware.gpu_model) > 1:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(card.index for card in cards)
    else:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if interface := hardware.network_interface:
        environment |= {"NCCL_SOCKET_IFNAME": interface, "GLOO_SOCKET_IFNAME": interface}
    for name, value in hardware.env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in str(value):
            raise Refusal(f"hardware.env.{name} is not an environment variable that a shell can set.")
        if LAUNCHER_VARIABLES.fullmatch(name) or name == "CUDA_VISIBLE_DEVICES":
            raise Refusal(f"hardware.env.{name} is derived from the plan.", "Use hardware.gpu_ids to choose cards.")
        if is_secret_name(name):
            raise Refusal(
                f"hardware.env.{name} looks like a secret, and would be saved with the run.", "Export it in your shell."
            )
        environment[name] = str(int(value) if isinstance(value, bool) else value)
    return environment
