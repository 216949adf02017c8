"""A run's `job.sbatch`, and `scripts/slurm/multinode.sh`, from one template."""

import re
import shlex
from pathlib import Path

from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.render.resources import cores_per_rank, ram_gib
from launcher.render.scripts import render
from launcher.spec.quantities import seconds
from launcher.spec.schema import Slurm

_TEMPLATE = "job.sbatch.j2"
_GPU_OR_COUNT = re.compile(r"--(nodes|ntasks\S*|gres|gpus\S*|signal|output|no-requeue)\b|-[NnGo]")


def check_path(path: Path) -> None:
    if not str(path).isprintable() or re.search(r'["\\]', str(path)):
        raise Refusal(
            f"the run folder {str(path)!r} has a line break, a backslash or a double quote, which Slurm would misread.",
            "Choose another output_dir or hardware.runs_dir.",
        )


def _directives(plan: Plan, folder: Path) -> list[str]:
    check_path(folder)
    site, ranks = plan.spec.hardware.slurm, min(plan.ranks_per_node)
    for extra in site.directives:
        if _GPU_OR_COUNT.match(extra):
            raise Refusal(
                f"hardware.slurm.directives has {extra}, which is derived from the plan.",
                "Use hardware.nodes, hardware.devices_per_node, hardware.slurm.gpu_type and hardware.slurm.grace.",
            )
    options = {
        "job-name": re.sub(r"[^\w.-]+", "-", folder.name, flags=re.ASCII),
        "nodes": plan.nodes,
        "gres": plan.device_type == "cuda" and ":".join(filter(None, ("gpu", site.gpu_type, str(ranks)))),
        "ntasks-per-node": 1,
        "cpus-per-task": (site.cpus_per_device or cores_per_rank(plan)) * ranks,
        "mem": f"{site.memory_gib or ram_gib(plan)}G",
        "time": site.time or plan.time_limit,
        **{name: getattr(site, name) for name in ("partition", "account", "qos", "constraint")},
        "output": f'"{str(folder).replace("%", "%%")}/logs/slurm-%j.out"',
    }
    return [f"--{name}={value}" for name, value in options.items() if value] + list(site.directives)


def job_script(plan: Plan, folder: Path, python: str) -> str:
    site = plan.spec.hardware.slurm
    try:
        container = shlex.split(site.container or "")
    except ValueError as error:
        raise Refusal(f"hardware.slurm.container is not a command: {error}.") from None
    return render(
        _TEMPLATE,
        run=folder,
        python=python,
        directives=_directives(plan, folder),
        setup=site.setup,
        container=container,
        grace=round(seconds(site.grace)),
    )


def multinode_script() -> str:
    directives = ["--job-name=launch", "--nodes=2", "--time=4:00:00"]
    return render(_TEMPLATE, run=None, directives=directives, setup=(), grace=round(seconds(Slurm().grace)))


if __name__ == "__main__":
    print(multinode_script(), end="")
