"""Faults in how a job's nodes find each other."""

import re
from collections.abc import Iterator

from launcher.doctor.finding import Finding, is_on, number, text
from launcher.doctor.jobs import Launch
from launcher.doctor.placeholders import readable, unknowns
from launcher.doctor.topology import Topology

# Each launcher has its own name for these.
_RANK = ("machine_rank", "node_rank")
_HEAD = ("main_process_ip", "master_addr", "rdzv_endpoint")
_PORT = ("main_process_port", "master_port", "rdzv_endpoint")


def uses_ssh(launch: Launch, shape: Topology) -> bool:
    """Whether DeepSpeed's own runner logs in to each node."""
    if shape.nodes == 1 or launch.tool not in ("accelerate", "deepspeed") or shape.backend != "DEEPSPEED":
        return False
    chosen = text(launch.settings, "deepspeed_multinode_launcher", "pdsh")
    return not is_on(launch.settings, "no_ssh") and chosen not in ("standard", "nossh")


def _pdsh(launch: Launch) -> Finding:
    where = launch.settings.get("deepspeed_multinode_launcher") or launch.settings.get("deepspeed_config") or launch.at
    chosen = text(launch.settings, "deepspeed_multinode_launcher")
    if launch.tool == "deepspeed":
        how, fix = "The deepspeed command uses pdsh", "Add --no_ssh and --node_rank, or use torchrun."
    else:
        by_default = "With no deepspeed_multinode_launcher, accelerate picks pdsh"
        how = f"DeepSpeed's {chosen} launcher is used" if chosen else by_default
        fix = "Set deepspeed_multinode_launcher: standard."
    if launch.srun is not None:
        message = f"{how}, which logs in to every node, although srun already starts one launcher on each."
        return where.error("pdsh-under-srun", message, fix)
    if launch.tool == "deepspeed":
        return where.note("pdsh-launcher", f"{how}, which needs ssh to every node.", fix)
    message = f"{how}. It needs ssh to every node, and the environment, tokens included, is copied to .deepspeed_env."
    return where.warning("pdsh-launcher", message, fix)


def _node_rank(launch: Launch) -> Iterator[Finding]:
    rank, is_static = launch.first(_RANK), text(launch.settings, "rdzv_backend", "static") == "static"
    fix = "Let each task expand it: srun bash -c '… \"$SLURM_NODEID\" …', in single quotes."
    if rank and (early := unknowns(str(rank.value), "batch")):
        outcome = (
            "Every node claims rank 0, and the rendezvous hangs."
            if is_static
            else "That is harmless here, because c10d ignores the node rank."
        )
        message = f"${early[0]} is expanded once, by the batch shell, before srun starts the tasks. {outcome}"
        yield rank.finding("node-rank-expanded-early", "error" if is_static else "note", message, fix)
    elif is_static and not (rank and unknowns(str(rank.value))):
        message = (
            f"srun gives every node the same node rank, {rank.value if rank else 0}, so the static rendezvous hangs."
        )
        yield (rank or launch.at).error("same-rank-on-every-node", message, fix)


def _head(launch: Launch) -> Iterator[Finding]:
    head = launch.first(_HEAD)
    fix = 'Use the first node: $(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1), or its IP address.'
    # A file's fixed address cannot serve a Slurm job, whose nodes change.
    may_be_in_default_config = launch.tool == "accelerate" and not (launch.accelerate or launch.reservation.directives)
    if head is None and may_be_in_default_config:
        message = "No head address is set, so the nodes cannot find each other unless the default config gives one."
        yield launch.at.warning("no-head-address", message, fix)
    elif head is None:
        message = "No head address is set, so the nodes cannot find each other" + (
            "." if launch.is_command else " unless the command line gives one."
        )
        yield launch.at.finding("no-head-address", "error" if launch.is_command else "note", message, fix)
    elif re.match(r"localhost|127\.|0\.0\.0\.0", str(head.value)) or unknowns(str(head.value), "task"):
        message = f"The head address is {readable(str(head.value))}, which on each node means that node itself."
        yield head.error("head-address-is-local", message, fix)


def _ports(launch: Launch) -> Iterator[Finding]:
    port = launch.first(_PORT)
    if port and {"UID", "EUID"} & {*unknowns(str(port.value))}:
        message = (
            "$UID serves as the port. It may be below 1024 or above 65535, "
            "and two of this user's jobs on one node collide."
        )
        yield port.warning("port-from-uid", message, "Derive it from the job: $((20000 + SLURM_JOB_ID % 10000)).")
    elif port and re.search(r"(^|:)\$SLURM_JOB_?ID$", readable(str(port.value))):
        message = "The job id serves as the port, and will pass 65535."
        yield port.warning("port-out-of-range", message, "Use $((20000 + SLURM_JOB_ID % 10000)).")
    for key in _PORT[:2]:
        if (value := number(launch.settings, key)) and not 0 < value < 2**16:
            message = f"{value} is not a port. Older torch wraps it around, and newer stops."
            yield launch.settings[key].warning("port-out-of-range", message, "Use one from 1024 to 65535.")


def check_rendezvous(launch: Launch, shape: Topology) -> Iterator[Finding]:
    yield from _ports(launch)
    spans_nodes = shape.nodes > 1 if shape.nodes else launch.srun is not None and (launch.reservation.nodes or 1) > 1
    if launch.tool == "python" or not spans_nodes:
        return
    if uses_ssh(launch, shape):
        yield _pdsh(launch)
        if launch.tool == "deepspeed" or launch.srun is None:
            return
    yield from _head(launch)
    if launch.srun is not None and number(launch.srun, "nodes") != 1:  # else each node has a command of its own
        yield from _node_rank(launch)
        if "kill_on_bad_exit" not in launch.srun:
            message = "If one node fails, the others keep the job, and its GPUs, until a timeout."
            yield launch.at.note("job-lingers", message, "Add --kill-on-bad-exit=1 to srun.")
