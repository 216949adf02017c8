"""A Slurm allocation, as each of its nodes reports it from inside a step, where the counts are right."""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil
from pydantic import BaseModel, ValidationError

from launcher.errors import Refusal
from launcher.hardware import host
from launcher.hardware.cards import Card, recognise
from launcher.hardware.inventory import Inventory, Node, stated_ram
from launcher.hardware.network import check_interface, own_address
from launcher.hardware.nvml import visible_cards
from launcher.spec.schema import Hardware
from launcher.units import counted

_PORTS = range(20000, 30000, 2)  # each job takes two: torchrun's, and the roll call's


class Survey(BaseModel):
    """What one node reports."""

    index: int
    host: str
    allocated_gpus: int
    allocated_cpus: int
    cards: list[Card]
    driver_problem: str | None
    cores: int
    ram_bytes: int
    shared_bytes: int
    networks: dict[str, str]
    """Each interface's address and prefix."""
    route: str | None
    """Its own address on the way to where srun runs."""
    port: int


def _free_port(job: int) -> int:
    for offset in range(len(_PORTS)):
        port = _PORTS[(job + offset) % len(_PORTS)]
        with suppress(OSError), socket.create_server(("", port)), socket.create_server(("", port + 1)):
            return port
    raise Refusal(f"no port from {_PORTS.start} to {_PORTS.stop} is free on {socket.gethostname()}.")


def survey_this_node() -> Survey:
    cards, problem, route = [], None, None
    try:
        cards = visible_cards()
    except Refusal as refusal:
        problem = refusal.problem
    with suppress(OSError, KeyError):
        route = own_address(os.environ["SLURM_LAUNCH_NODE_IPADDR"])
    addresses = ((name, each) for name, entries in psutil.net_if_addrs().items() for each in entries)
    return Survey(
        index=int(os.environ["SLURM_NODEID"]),
        host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        allocated_gpus=int(os.environ.get("SLURM_GPUS_ON_NODE") or 0),
        allocated_cpus=int(os.environ.get("SLURM_CPUS_ON_NODE") or 1),
        cards=cards,
        driver_problem=problem,
        cores=min(host.usable_cores(), int(os.environ.get("SLURM_CPUS_ON_NODE") or 2**20)),
        ram_bytes=host.free_ram(),
        shared_bytes=host.free_shared_memory(),
        networks={name: f"{each.address}/{each.netmask}" for name, each in addresses if each.family == socket.AF_INET},
        route=route,
        port=_free_port(int(os.environ["SLURM_JOB_ID"])),
    )


def read_surveys(text: str) -> list[Survey]:
    """Sites' prologs may print lines of their own among these."""
    found = {}
    for line in text.splitlines():
        with suppress(ValidationError):
            survey = Survey.model_validate_json(line[max(0, line.find("{")) :])
            found[survey.index] = survey
    expected = int(os.environ["SLURM_JOB_NUM_NODES"])
    if sorted(found) != list(range(expected)):
        answered = ", ".join(each.host for each in found.values()) or "none"
        raise Refusal(f"of the nodes {os.environ.get('SLURM_JOB_NODELIST')}, only these answered: {answered}.")
    return [found[index] for index in range(expected)]


def head_address(surveys: list[Survey], interface: str | None) -> str:
    """A number rather than a name, which the other nodes might not resolve."""
    head, last = surveys[0], surveys[-1]
    for survey in surveys:
        check_interface(interface, survey.host, survey.networks)
    networks = [
        ipaddress.IPv4Interface(text) for name, text in head.networks.items() if name in (interface or name).split(",")
    ]
    shared = [
        each for each in networks if interface or (last.route and ipaddress.ip_address(last.route) in each.network)
    ]
    candidates = [*(str(each.ip) for each in shared), head.route]
    return next((each for each in candidates if each and not ipaddress.ip_address(each).is_loopback), head.host)


def _node(survey: Survey, hardware: Hardware) -> Node:
    stated = None if hardware.devices_per_node == "auto" else hardware.devices_per_node
    ranks = survey.allocated_gpus or ((stated or 1) if hardware.device_type == "cpu" else 0)
    if hardware.device_type != "cpu" and not 0 < ranks <= len(survey.cards):
        raise Refusal(
            f"{survey.host} has no usable GPU for each rank: Slurm gave it {ranks}, "
            f"and the driver shows {len(survey.cards)}.",
            survey.driver_problem or "",
            "Ask for GPUs with --gres=gpu:N. To run on CPU processes on purpose, add hardware.device_type=cpu.",
        )
    if stated not in (None, ranks):
        raise Refusal(
            f"the hardware says {counted(stated or 0, 'device')} on each node, and Slurm gave {survey.host} {ranks}.",
            "In a job, the allocation is the only source of counts. Use hardware=slurm, "
            "or ask sbatch for what you meant.",
        )
    cards = () if hardware.device_type == "cpu" else tuple(survey.cards[:ranks])
    return Node(
        ranks=ranks,
        cards=cards,
        cores=survey.cores,
        ram_bytes=stated_ram(hardware, survey.ram_bytes),
        shared_bytes=survey.shared_bytes,
        host=survey.host,
    )


def allocation_inventory(surveys: list[Survey], hardware: Hardware) -> Inventory:
    if hardware.nodes not in ("auto", len(surveys)):
        raise Refusal(
            f"the hardware says {counted(hardware.node_count, 'node')}, and Slurm gave {len(surveys)}.",
            "In a job, the allocation is the only source of counts. Use hardware=slurm, "
            "or ask sbatch for what you meant.",
        )
    if hardware.gpu_ids:
        raise Refusal("hardware.gpu_ids chooses cards, and in a job Slurm does.", "Remove it.")
    nodes = tuple(_node(survey, hardware) for survey in surveys)
    others = {
        card.name
        for node in nodes
        for card in node.cards
        if hardware.gpu_model and recognise(card.name) not in hardware.gpu_model
    }
    warnings = tuple(
        f"The job has a {name}, not hardware.gpu_model; the plan is for the real cards." for name in sorted(others)
    )
    return Inventory(
        device_type="cpu" if hardware.device_type == "cpu" else "cuda", nodes=nodes, at_hand=True, warnings=warnings
    )
