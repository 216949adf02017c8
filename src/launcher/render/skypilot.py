"""`task.sky.yaml`: the plan as a SkyPilot task, for one rented machine that may be taken away."""

import math
import shlex
from pathlib import Path
from typing import Any

import yaml

from launcher import shipped
from launcher.errors import Refusal
from launcher.files import matching
from launcher.hardware.cards import catalogue, recognise
from launcher.plan.schema import Plan
from launcher.render.resources import cores_per_rank, ram_gib
from launcher.render.users_code import code_files, local_inputs
from launcher.units import GIB

FILE = "task.sky.yaml"
_BESIDE_THE_RUN = 100  # GiB, for the system, the libraries and the token cache
_SOURCE = ("pyproject.toml", "constraints.txt", "README.md", "src", "conf", "recipes")


class _Dumper(yaml.SafeDumper):
    """Writes scripts as blocks, which people can edit."""


_Dumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)
)


def _resources(plan: Plan) -> dict[str, Any]:
    ranks, weights = plan.world_size, 4 * plan.model.parameters
    resources = {"cpus": f"{cores_per_rank(plan) * ranks}+", "memory": f"{ram_gib(plan)}+", "use_spot": True}
    resources["disk_size"] = math.ceil((plan.disk_bytes + weights) / GIB) + _BESIDE_THE_RUN
    if plan.device_type == "cpu":
        return resources
    names = {catalogue().get(recognise(rank.device) or "", {}).get("sky") for rank in plan.ranks}
    if len(names) > 1 or None in names:
        rented = ", ".join(key for key, entry in catalogue().items() if "sky" in entry)
        raise Refusal(
            "SkyPilot rents no machine with the plan's cards.", f"Set hardware.gpu_model to one of: {rented}."
        )
    return {"accelerators": f"{names.pop()}:{ranks}", **resources}


def sky_task(plan: Plan, folder: Path) -> str:
    """The user's files go to the paths that they have here, so the recipe needs no change."""
    spec, url = plan.spec, plan.spec.checkpoint.copy_to
    if not url or plan.nodes > 1:
        raise Refusal(
            "a SkyPilot task is for one node, with checkpoint.copy_to.", "Its machines share no folder, and keep none."
        )
    if not (shipped.ROOT / "pyproject.toml").is_file():
        raise Refusal("a SkyPilot task takes the launcher's source along, and this is not a clone.", "Run it from one.")
    files = [
        *(file for _, path in local_inputs(spec) for file in ([Path(path)] if Path(path).exists() else matching(path)))
    ]
    files += sorted(code_files(spec, plan.working_dir))
    mounts = {f"~/launcher/{name}": str(shipped.ROOT / name) for name in _SOURCE}
    mounts |= {"~/recipe.yaml": str(folder / "recipe.yaml")} | {str(file): str(file) for file in files}
    hardware = [
        "hardware=auto",
        f"hardware.device_type={plan.device_type}",
        f"hardware.devices_per_node={plan.world_size}",
    ]
    command = shlex.join(
        ["--or-resume", *hardware, *(f"hardware.env.{name}={value}" for name, value in spec.hardware.env.items())]
    )
    task = {
        "name": "launch-" + plan.run_id[:6],
        "resources": _resources(plan),
        "file_mounts": mounts,
        "setup": "set -e\nuv venv --python 3.11 ~/venv\n"
        "uv pip install --python ~/venv --constraint ~/launcher/constraints.txt ~/launcher'[stores]'\n",
        "run": f"export PYTHONPATH={shlex.quote(plan.working_dir)}\n"
        f"~/venv/bin/launch recipe=~/recipe.yaml output_dir=~/run {command}\n",
    }
    body = yaml.dump(task, Dumper=_Dumper, sort_keys=False, width=10**6)
    return f"# Generated from plan.json. Start it with: sky jobs launch {FILE}\n{body}"
