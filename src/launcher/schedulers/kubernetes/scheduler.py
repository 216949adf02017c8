"""Kubernetes, from a machine that has kubectl and need not mount the volume."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.schedulers.base import JobState, Report, RunningJob, Scheduler, Submitted
from launcher.schedulers.kubernetes import watching
from launcher.schedulers.kubernetes.kubectl import Namespace, job_id, split_id
from launcher.schedulers.kubernetes.manifest import LABEL, STOP, check_site, manifest
from launcher.schedulers.kubernetes.order import run_path
from launcher.schedulers.kubernetes.pod import Pod
from launcher.spec.kubernetes import Kubernetes
from launcher.spec.schema import Hardware, Slurm


class KubernetesScheduler(Scheduler):
    """A run is one Indexed Job. Its pods plan again on the cards that they get, and outlast each other's evictions."""

    script_name, shares_files = "job.k8s.yaml", False

    def serves(self, hardware: Hardware) -> bool:
        return hardware.kubernetes != Kubernetes()

    def require(self, hardware: Hardware) -> None:
        check_site(hardware.kubernetes)
        if hardware.slurm != Slurm():
            raise Refusal("the hardware has keys of both Slurm and Kubernetes.", "Keep one of the two.")
        if hardware.gpu_ids:
            raise Refusal(
                "hardware.gpu_ids chooses cards, and in a pod Kubernetes does.", "Use hardware.devices_per_node."
            )

    def check_path(self, folder: Path) -> None:
        """Any will do, as only a name is made from it."""

    def time_limit(self, hardware: Hardware, seconds: float | None, factor: float) -> tuple[str | None, str]:
        return None, ""

    def render(self, plan: Plan, folder: Path, python: str) -> str:
        return manifest(plan, folder)

    def is_for(self, script: str, folder: Path) -> bool:
        return False  # it holds the recipe and the code, and so is always written anew

    def _job(self, folder: Path) -> tuple[Namespace, dict[str, Any]]:
        *_, job = yaml.safe_load_all((folder / self.script_name).read_bytes())
        return Namespace.current(job["metadata"].get("namespace")), job

    def check_job(self, folder: Path) -> str | None:
        namespace, job = self._job(folder)
        pod = job["spec"]["template"]["spec"]
        name = pod["volumes"][0]["persistentVolumeClaim"]["claimName"]
        if (claim := namespace.get("persistentvolumeclaim", name)) is None:
            raise Refusal(
                f"the namespace {namespace.name} has no claim {name}.", "docs/kubernetes.md shows how to make one."
            )
        if job["spec"]["completions"] > 1 and "ReadWriteMany" not in claim["spec"]["accessModes"]:
            raise Refusal(
                f"the claim {name} is {claim['spec']['accessModes'][0]}, and several nodes must write to it.",
                "Use a claim that is ReadWriteMany, or one node.",
            )
        for secret in (each["secretRef"]["name"] for each in pod["containers"][0].get("envFrom", ())):
            if namespace.lacks("secret", secret):
                raise Refusal(
                    f"the namespace {namespace.name} has no secret {secret}.",
                    f"Make it with: kubectl create secret generic {secret} --from-env-file=FILE",
                )
        return None

    def submit(self, folder: Path, after_job: str | None) -> Submitted:
        (namespace, job), file = self._job(folder), f"--filename={folder / self.script_name}"
        name = job["metadata"]["name"]
        self.cancel(job_id(namespace, name))  # an earlier one of this run, which has ended
        try:
            made = namespace.run("create", file, "--output=jsonpath={.metadata.uid} ")
        except Refusal:
            self.cancel(job_id(namespace, name))
            raise
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": made.split()[-1]}
        for kind in ("configmap", "service"):  # so that they go with the Job
            namespace.attempt("patch", kind, name, f"--patch={json.dumps({'metadata': {'ownerReferences': [owner]}})}")
        return Submitted(job_id(namespace, name), f"launch logs {shlex.quote(str(folder))} --follow")

    def report(self, job: str) -> Report | None:
        return watching.report(*split_id(job))

    def state(self, job: str | None) -> JobState | None:
        found = self.report(job) if job else None
        return (
            JobState(found.state == "running", found.text) if found and found.state in ("queued", "running") else None
        )

    def cancel(self, job: str) -> None:
        """It waits until the pods have gone, so that no two jobs have the run."""
        namespace, name = split_id(job)
        namespace.run("delete", "job", name, "--ignore-not-found", "--cascade=foreground")
        namespace.run("delete", "configmap,service", name, "--ignore-not-found")

    def ask_to_stop(self, job: str) -> None:
        namespace, name = split_id(job)
        namespace.run("annotate", "pods", f"--selector={LABEL}={name}", f"{STOP}=true", "--overwrite")

    def show_log(self, job: str, node: int, follow: bool) -> None:
        namespace, name = split_id(job)
        if (pod := watching.newest_pods(namespace, name).get(node)) is None:
            raise Refusal(f"the job has no pod {node}.", "The run folder on the volume keeps each rank's log.")
        namespace.run("logs", pod["metadata"]["name"], f"--follow={follow}", shows=True)

    def place_of(self, plan: Plan, folder: Path) -> str:
        return f"{run_path(plan, folder)} on the volume {plan.spec.hardware.kubernetes.volume}"

    def enclosing_job(self) -> RunningJob | None:
        return Pod() if {"LAUNCH_JOB", "JOB_COMPLETION_INDEX"} <= os.environ.keys() else None
