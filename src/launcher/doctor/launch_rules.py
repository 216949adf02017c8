"""Faults in how processes are counted and started."""

import re
from collections.abc import Iterator
from dataclasses import replace

from launcher.doctor.deepspeed_command import check_deepspeed_command
from launcher.doctor.finding import Finding, is_on, number, text
from launcher.doctor.jobs import Launch
from launcher.doctor.placeholders import readable, unknowns
from launcher.doctor.rendezvous_rules import check_rendezvous, uses_ssh
from launcher.doctor.topology import Topology

_EXCLUSIVE = ("multi_gpu", "cpu", "tpu", "use_deepspeed", "use_fsdp")
_ONLY_ACCELERATES = {"num_processes", "multi_gpu", "use_deepspeed", "use_fsdp", "num_machines"}
_PRECISIONS = ("no", "fp16", "bf16", "fp8")
# What the options that were read settle, whatever the others are.
_SETTLED_BY_FLAGS = (
    *("two-backends", "value-type", "flag-after-script", "launcher-per-gpu"),
    *("port-from-uid", "port-out-of-range", "timestamp-per-node"),
)
_SETTLED_BY_COUNTS = ("processes-not-divisible", "more-processes-than-gpus", "idle-gpus", "node-count-mismatch")
_LIKELY = ("node-rank-expanded-early", "launcher-without-srun", "head-address-is-local")
_PROCESSES_AND_NODES = ({"num_processes", "num_machines"}, {"nproc_per_node", "nnodes"})
# Right for one of a job's several steps, such as an evaluation, or training beside a server.
_USES_A_PART = ("idle-gpus", "node-count-mismatch", "launcher-without-srun")
_COUNTS = ("num_processes", "num_machines", "nnodes", "nproc_per_node", "num_gpus", "num_nodes")


def _accelerate_counts(launch: Launch, shape: Topology) -> Iterator[Finding]:
    settings, total, nodes = launch.settings, number(launch.settings, "num_processes"), shape.nodes
    in_file = text(launch.accelerate.settings, "distributed_type").upper() if launch.accelerate else ""
    if total and nodes and nodes > 1 and total % nodes:
        message = (
            f"num_processes is the total over all machines. {total} processes over {nodes} machines start "
            f"{total // nodes} on each, without a warning."
        )
        fix = f"For {shape.cards or total} on each machine, set num_processes to {(shape.cards or total) * nodes}."
        yield shape.count.error("processes-not-divisible", message, fix)
    chosen = [flag for flag in _EXCLUSIVE if is_on(launch.flags, flag)]
    if len(chosen) > 1:
        message = f"accelerate takes only one of --{' and --'.join(chosen)}, and stops with a ValueError."
        yield launch.flags[chosen[0]].error("two-backends", message, f"Remove --{chosen[0]}.")
    elif is_on(launch.flags, "multi_gpu") and number(launch.flags, "num_processes") == 1:
        message = "--multi_gpu needs two or more processes, so accelerate stops with a ValueError."
        yield launch.flags["multi_gpu"].error("two-backends", message, "Remove --multi_gpu.")
    elif is_on(launch.flags, "multi_gpu") and in_file in ("DEEPSPEED", "FSDP"):
        name = "DeepSpeed" if in_file == "DEEPSPEED" else in_file
        message = f"--multi_gpu overrides the file's distributed_type, so {name} is switched off and plain DDP runs."
        yield launch.flags["multi_gpu"].error("multi-gpu-overrides-backend", message, "Remove --multi_gpu.")
    elif total and total > 1 and shape.backend in ("NO", "MULTI_CPU") and "mpirun_hostfile" not in settings:
        message = f"With distributed_type {shape.backend}, accelerate starts one process, not {total}."
        fix = "Set distributed_type to MULTI_GPU."
        # By itself, such a file may well be meant for one GPU.
        yield settings["distributed_type"].finding(
            "one-process-only", "error" if launch.is_command else "warning", message, fix
        )
    if shape.backend in ("DEEPSPEED", "FSDP") and chosen == ["cpu"]:
        message = f"--cpu starts a single plain process, so {shape.backend} is not used."
        yield launch.flags["cpu"].error("cpu-overrides-backend", message, "Remove --cpu.")
    for section, backend in (("deepspeed_config", "DEEPSPEED"), ("fsdp_config", "FSDP")):
        if is_on(settings, section) and backend not in (in_file, shape.backend):
            message = f"{section} has no effect, because distributed_type is {in_file or 'not set'}."
            fix = f"Set distributed_type to {backend}, or remove the section."
            # One process has nothing to shard, so the section may be left over on purpose.
            yield settings[section].finding("section-ignored", "warning" if total == 1 else "error", message, fix)


def _accelerate_flags(launch: Launch, shape: Topology) -> Iterator[Finding]:
    precision = text(launch.flags, "mixed_precision", "no")
    if precision not in _PRECISIONS and not unknowns(precision):
        message = f"--mixed_precision takes {', '.join(_PRECISIONS)}, so accelerate stops on {precision}."
        yield launch.flags["mixed_precision"].error("value-type", message, "For fp32, write no.")
    for backend, pattern in (("DEEPSPEED", r"zero\w+|deepspeed_\w+|offload_\w+"), ("FSDP", r"fsdp_\w+")):
        idle = [flag for flag in launch.flags if re.fullmatch(pattern, flag)]
        if idle and shape.backend != backend:
            message = f"--{idle[0]} has no effect, because nothing here turns {backend} on."
            yield launch.flags[idle[0]].warning("section-ignored", message, f"Add --use_{backend.lower()}.")
    for flag in launch.program_flags.keys() & _ONLY_ACCELERATES:
        message = f"--{flag} comes after the script's name, so it goes to the script and not to accelerate."
        yield launch.program_flags[flag].warning("flag-after-script", message, "Move it before the script.")


def _against_the_cards(launch: Launch, shape: Topology) -> Iterator[Finding]:
    reserved, cards, per_node = launch.reservation.nodes, shape.cards, shape.per_node
    tasks = launch.reservation.tasks_per_node(launch.srun) if launch.srun is not None else 1
    if launch.tool == "python":
        if cards and cards > 1 and per_node == 1 and launch.is_alone and "device_map" not in launch.program_flags:
            message = (
                f"This starts one process for {cards} GPUs. Unless it spawns others, all but one GPU idle, "
                "or take turns."
            )
            fix = f"Start it with torchrun --nproc-per-node={cards}."
            yield launch.at.warning("one-process-many-gpus", message, fix)
        return
    if tasks and tasks > 1:
        message = (
            f"srun starts {tasks} launchers on each node, and each starts its own {per_node or 'set of'} "
            "processes on the same GPUs."
        )
        fix = "Use --ntasks-per-node=1: the launcher starts one process for each GPU."
        yield launch.at.error("launcher-per-gpu", message, fix)
    reaches_other_nodes = launch.srun is not None or launch.started_remotely or uses_ssh(launch, shape)
    if reserved and reserved > 1 and not reaches_other_nodes:
        message = (
            f"{reserved} nodes are reserved, but without srun the launcher runs only on the first. "
            "It waits for the others, or leaves them idle."
        )
        yield launch.at.error("launcher-without-srun", message, "Start it with srun --ntasks-per-node=1.")
    elif reserved and shape.nodes and shape.nodes != reserved and not (launch.srun and "nodes" in launch.srun):
        outcome = "It waits for ever for the rest." if shape.nodes > reserved else "The nodes train apart, or collide."
        message = f"{reserved} nodes are reserved, and the launcher is told of {shape.nodes}. {outcome}"
        fix = "Pass $SLURM_JOB_NUM_NODES."
        yield (launch.first(("num_machines", "nnodes", "num_nodes")) or launch.at).error(
            "node-count-mismatch", message, fix
        )
    if not cards or not per_node:
        return
    nodes = shape.nodes or 1
    fix = (
        f"Set num_processes to {cards * nodes}, the total."
        if launch.tool == "accelerate"
        else f"Start {cards} on each node."
    )
    if per_node > cards:
        message = (
            f"{per_node} processes start on each node, which offers {cards} GPUs. "
            "The extra ones fail with 'invalid device ordinal', or share a card."
        )
        yield shape.count.error("more-processes-than-gpus", message, fix)
    elif per_node < cards and (tasks or 1) == 1:
        is_reserved = cards == launch.reservation.gpus_per_node
        message = (
            f"{cards * nodes} GPUs are {'reserved' if is_reserved else 'offered'} and {per_node * nodes} "
            f"processes start, so {(cards - per_node) * nodes} GPUs idle."
        )
        yield shape.count.finding("idle-gpus", "error" if is_reserved else "warning", message, fix)


def _values(launch: Launch) -> Iterator[Finding]:
    for key, setting in (launch.flags | launch.program_flags).items():
        if "date" in unknowns(str(setting.value), "task"):
            message = f"Each node works out --{key} from its own clock, so ranks may write to different folders."
            yield setting.warning("timestamp-per-node", message, "Set it once in the batch shell, and export it.")
    if unresolved := [key for key in _COUNTS if key in launch.flags and unknowns(str(launch.flags[key].value))]:
        message = (
            f"--{unresolved[0]} is {readable(str(launch.flags[unresolved[0]].value))}, known only at run time, "
            "so the process count was not checked."
        )
        yield launch.flags[unresolved[0]].note("not-worked-out", message, "Check it by hand.")


def _findings(launch: Launch, shape: Topology) -> Iterator[Finding]:
    if launch.tool == "accelerate":
        yield from _accelerate_counts(launch, shape)
        yield from _accelerate_flags(launch, shape)
        if launch.accelerate is None and "config_file" not in launch.flags:
            message = (
                "With no --config_file, accelerate reads the user's default_config.yaml, "
                "which may be left from another job."
            )
            yield launch.at.note("default-config", message, "Pass --config_file.")
    if launch.tool == "deepspeed":
        yield from check_deepspeed_command(launch)
    yield from _against_the_cards(launch, shape)
    yield from _values(launch)
    yield from check_rendezvous(launch, shape)


def _as_far_as_known(launch: Launch, finding: Finding) -> Finding | None:
    """With its config file or some of its options unread, no default can be counted on."""
    has_counts = any(launch.flags.keys() >= pair for pair in _PROCESSES_AND_NODES)
    if finding.id in _SETTLED_BY_FLAGS or (has_counts and finding.id in _SETTLED_BY_COUNTS):
        return finding
    if finding.id in _LIKELY and finding.severity == "error":
        return replace(finding, severity="warning", message=f"Unless what was not read mends it: {finding.message}")
    return None


def check_launch(launch: Launch, shape: Topology) -> Iterator[Finding]:
    if launch.has_unread_options:
        message = f"{readable(launch.program)} may hold more options, so what depends on them was not checked."
        yield launch.at.note("not-worked-out", message, "Write them out, or check them by hand.")
    for finding in _findings(launch, shape):
        may_be_meant = finding.id in _USES_A_PART and not launch.is_alone
        weighed = replace(finding, severity="warning") if may_be_meant else finding
        yield from filter(None, [_as_far_as_known(launch, weighed) if launch.is_partly_known else weighed])
