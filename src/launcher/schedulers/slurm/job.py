"""A Slurm job, from inside its batch script."""

import os
import shutil
from functools import cached_property
from typing import Any

from launcher.hardware.cards import recognise
from launcher.hardware.inventory import Inventory
from launcher.schedulers.base import Allocation, RunningJob
from launcher.schedulers.slurm import commands
from launcher.schedulers.slurm.allocation import (
    Survey,
    allocation_inventory,
    head_address,
    read_surveys,
    survey_this_node,
)
from launcher.schedulers.slurm.request import JobRequest
from launcher.spec.schema import Hardware, Spec

_FIRST_JOB = "LAUNCH_FIRST_JOB"
"""In a job that took another's place, the id that the user was given."""


class SlurmJob(RunningJob):
    """It reads the job's environment, and asks the controller for what that cannot say."""

    def __init__(self) -> None:
        self.id = os.environ["SLURM_JOB_ID"]
        self.first_id = os.environ.get(_FIRST_JOB) or self.id
        self.is_restarted = int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0

    @cached_property
    def request(self) -> JobRequest:
        return commands.job_request(self.id)

    def replace_if_short(self, hardware: Hardware, script: str, arguments: list[str]) -> str | None:
        shortage = self.request.shortage(hardware)
        if shortage is None or _FIRST_JOB in os.environ:
            return None
        resources, carried_over = self.request.fuller(hardware)
        options = [*resources, *carried_over, f"--export=ALL,{_FIRST_JOB}={self.id}"]
        successor = commands.resubmit(script, options, arguments)
        return (
            f"Job {self.id} {shortage}. Job {successor} takes its place, and writes to this log: {' '.join(resources)}"
        )

    def step_options(self) -> list[str]:
        return self.request.step_options()

    def survey(self) -> str:
        return survey_this_node().model_dump_json()

    def _within_ram_limit(self, survey: Survey) -> Survey:
        """Where no cgroup shows the limit, Slurm may still enforce it. A container may have no scontrol to ask."""
        limit = shutil.which("scontrol") and self.request.ram_bytes(survey.allocated_cpus, survey.allocated_gpus)
        return survey.model_copy(update={"ram_bytes": min(survey.ram_bytes, int(limit))}) if limit else survey

    def allocation(self, surveys: str, hardware: Hardware) -> Allocation:
        nodes = [self._within_ram_limit(each) for each in read_surveys(surveys)]
        inventory = allocation_inventory(nodes, hardware)
        return Allocation(inventory, head_address(nodes, hardware.network_interface), nodes[0].port)

    def as_allocated(self, spec: Spec, inventory: Inventory) -> Spec:
        site, counts = spec.hardware.slurm, {node.ranks for node in inventory.nodes}
        changes: dict[str, Any] = {
            "hardware.nodes": len(inventory.nodes),
            "hardware.device_type": inventory.device_type,
        }
        changes["hardware.devices_per_node"] = counts.pop() if len(counts) == 1 else "auto"
        if len(known := {recognise(card.name) for card in inventory.cards}) == 1 and None not in known:
            changes["hardware.gpu_model"] = tuple(known)
        for name in ("partition", "account", "qos"):
            changes[f"hardware.slurm.{name}"] = os.environ.get(f"SLURM_JOB_{name.upper()}") or getattr(site, name)
        if shutil.which("squeue") and (limit := commands.job_field(self.id, "%l")) and limit[0].isdigit():
            changes["hardware.slurm.time"] = limit
        return spec.replace(changes)
