"""How many processes a launch really starts, and under which back end, as each launcher's source works it out."""

from dataclasses import dataclass

from launcher.doctor.deepspeed_command import chooses_its_own_gpus, included
from launcher.doctor.finding import Setting, is_on, number, text
from launcher.doctor.jobs import Launch
from launcher.doctor.placeholders import unknowns

_BACKEND_FLAGS = {"use_deepspeed": "DEEPSPEED", "use_fsdp": "FSDP", "multi_gpu": "MULTI_GPU"}


@dataclass(frozen=True)
class Topology:
    """The processes that a launch starts. A count is None where the files do not settle it."""

    backend: str
    nodes: int | None
    per_node: int | None
    count: Setting
    """Where the number of processes is set."""
    cards: int | None
    """GPUs that each node offers."""

    @property
    def world_size(self) -> int | None:
        return self.nodes * self.per_node if self.nodes and self.per_node else None

    @property
    def is_distributed(self) -> bool:
        return self.backend != "NO" and self.world_size != 1


def _visible_cards(launch: Launch) -> int | None:
    named = None if chooses_its_own_gpus(launch) else launch.variables.get("CUDA_VISIBLE_DEVICES")
    listed = text(launch.settings, "gpu_ids", "all")
    if listed == "all":
        listed = named.text if named else ""
    return len(listed.split(",")) if listed and not unknowns(listed) else launch.reservation.gpus_per_node


def _count(launch: Launch, key: str, default: int | None) -> int | None:
    return number(launch.settings, key) if key in launch.settings else default


def _scripts_backend(launch: Launch) -> str:
    """Where the launcher chooses none, the script's options do."""
    if launch.deepspeed is not None:
        return "DEEPSPEED"
    return "FSDP" if "fsdp" in launch.program_flags else "MULTI_GPU"


def _of_python(launch: Launch, cards: int | None) -> Topology:
    if launch.srun is None:
        return Topology("NO", 1, 1, launch.at, cards)
    nodes, tasks = launch.reservation.nodes or 1, launch.reservation.tasks_per_node(launch.srun)
    return Topology("NO" if nodes == tasks == 1 else _scripts_backend(launch), nodes, tasks, launch.at, cards)


def _of_torchrun(launch: Launch, cards: int | None) -> Topology:
    settings = launch.settings
    nodes = 1 if is_on(settings, "standalone") else _count(launch, "nnodes", 1)
    per_node = cards if text(settings, "nproc_per_node") in ("auto", "gpu") else _count(launch, "nproc_per_node", 1)
    return Topology(_scripts_backend(launch), nodes, per_node, settings.get("nproc_per_node", launch.at), cards)


def _of_deepspeed(launch: Launch, cards: int | None) -> Topology:
    settings, slots = launch.settings, included(launch)
    if slots and len(set(slots)) == 1:
        return Topology("DEEPSPEED", len(slots), slots[0], settings["include"], cards)
    nodes = _count(launch, "num_nodes", None if "hostfile" in settings else 1)
    per_node = _count(launch, "num_gpus", None if {"include", "exclude"} & settings.keys() else cards)
    return Topology("DEEPSPEED", nodes, per_node, settings.get("num_gpus", launch.at), cards)


def _of_accelerate(launch: Launch, cards: int | None) -> Topology:
    settings = launch.settings
    by_flag = next((name for flag, name in _BACKEND_FLAGS.items() if is_on(launch.flags, flag)), None)
    backend = by_flag or text(settings, "distributed_type", "MULTI_GPU").upper()
    nodes = _count(launch, "num_machines", 1)
    total = _count(launch, "num_processes", None if launch.accelerate else cards)
    per_node = total // nodes if nodes and total is not None and nodes > 0 else None
    if backend in ("NO", "MULTI_CPU") and "mpirun_hostfile" not in settings:
        per_node = 1
    return Topology(backend, nodes, per_node, settings.get("num_processes", launch.at), cards)


def topology(launch: Launch) -> Topology:
    by_tool = {"python": _of_python, "torchrun": _of_torchrun, "deepspeed": _of_deepspeed, "accelerate": _of_accelerate}
    return by_tool[launch.tool](launch, _visible_cards(launch))
