"""Slurm, from a login node."""

import os
from pathlib import Path

from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.render.scripts import quote
from launcher.schedulers.base import JobState, RunningJob, Scheduler, Submitted
from launcher.schedulers.slurm import commands, script
from launcher.schedulers.slurm.job import SlurmJob
from launcher.schedulers.slurm.time_limit import choose_limit
from launcher.spec.schema import Hardware


class SlurmScheduler(Scheduler):
    """A run is one batch script, which plans again on the nodes that it gets, and requeues itself."""

    script_name = "job.sbatch"

    def require(self, hardware: Hardware) -> None:
        commands.require()
        if hardware.gpu_ids:
            raise Refusal("hardware.gpu_ids chooses cards, and in a job Slurm does.", "Use hardware.devices_per_node.")

    def check_path(self, folder: Path) -> None:
        script.check_path(folder)

    def time_limit(self, hardware: Hardware, seconds: float | None, factor: float) -> tuple[str | None, str]:
        return choose_limit(hardware.slurm, seconds, factor)

    def render(self, plan: Plan, folder: Path, python: str) -> str:
        return script.job_script(plan, folder, python)

    def is_for(self, script: str, folder: Path) -> bool:
        return f"--run {quote(folder)})" in script

    def submit(self, folder: Path, after_job: str | None) -> Submitted:
        job = commands.submit(folder / self.script_name, after_job)
        return Submitted(job, str(folder / "logs" / f"slurm-{job}.out"))

    def check_job(self, folder: Path) -> str | None:
        start = commands.expected_start(folder / self.script_name)
        return start and f"Slurm expects it to start at {start}"

    def state(self, job: str | None) -> JobState | None:
        text = commands.job_state(job)
        return JobState(text.startswith(("RUNNING", "COMPLETING")), text) if text else None

    def cancel(self, job: str) -> None:
        commands.cancel(job)

    def enclosing_job(self) -> RunningJob | None:
        return SlurmJob() if "SLURM_JOB_ID" in os.environ else None
