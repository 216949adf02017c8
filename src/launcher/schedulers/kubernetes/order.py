"""What travels with a job: its recipe, as the pods will see its paths, and the user's code."""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

from launcher.errors import Refusal
from launcher.files import matching
from launcher.plan.schema import Plan
from launcher.render.users_code import code_files, local_inputs, with_code_moved
from launcher.schedulers.base import Order, sent_stages
from launcher.spec.schema import Spec

_LONGEST_STEM = 40  # a pod's host name has the job's name and its number, and at most 63 characters


def job_name(plan: Plan, folder: Path) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", folder.name.lower())[:_LONGEST_STEM].strip("-")
    return f"{stem if stem[:1].isalpha() else f'run-{stem}'.rstrip('-')}-{plan.run_id[:6]}"


def run_path(plan: Plan, folder: Path) -> Path:
    return Path(plan.spec.hardware.kubernetes.mount, "runs", job_name(plan, folder))


def _check_inputs(spec: Spec) -> None:
    """A path that is not here either may be the image's own."""
    mount = spec.hardware.kubernetes.mount
    for key, path in local_inputs(spec):
        is_here = Path(path).exists() or any(matching(path))
        if is_here and not Path(path).is_relative_to(mount):
            raise Refusal(
                f"{key} is {path} on this machine, which the pods cannot see.",
                f"Copy it to the volume and give its path under {mount}, or name one on the hub.",
            )


def make_order(plan: Plan, folder: Path) -> tuple[Order, bytes]:
    """With the code as a zip file, whose members have their whole paths."""
    mount = Path(plan.spec.hardware.kubernetes.mount)
    place = mount / "jobs" / job_name(plan, folder)
    stages = sent_stages(folder)
    stages |= dict.fromkeys(list(stages)[:1], plan.spec)

    def moved(path: str) -> Path:
        return place / "code" / Path(path).relative_to("/")

    def for_pods(spec: Spec) -> Spec:
        _check_inputs(spec)
        # To the pods it is a run like any other, on the nodes that they find themselves on.
        hardware: dict[str, Any] = plan.spec.hardware.model_dump() | {"kubernetes": {}, "device_type": plan.device_type}
        hardware |= {"nodes": plan.nodes, "devices_per_node": plan.ranks_per_node[0]}
        hardware |= {"cache_dir": str(mount / "cache"), "runs_dir": str(mount / "runs")}
        return with_code_moved(spec, moved).replace({"hardware": hardware, "output_dir": str(run_path(plan, folder))})

    with zipfile.ZipFile(code := io.BytesIO(), "w") as archive:
        for file in sorted(
            {file for spec in (plan.spec, *stages.values()) for file in code_files(spec, plan.working_dir)}
        ):
            archive.writestr(zipfile.ZipInfo(str(file.relative_to("/"))), file.read_bytes(), zipfile.ZIP_DEFLATED)
    order = Order(
        spec=for_pods(plan.spec),
        stages={name: for_pods(spec) for name, spec in stages.items()},
        resumed_with=plan.resumed_with,
        allows_changes=plan.allows_changes,
        working_dir=moved(plan.working_dir),
        place=place,
    )
    return order, code.getvalue()
