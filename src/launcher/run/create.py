"""Making a run folder, and writing a plan into it."""

import importlib.util
import re
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from launcher.errors import Refusal
from launcher.files import write_atomically
from launcher.hardware.host import free_disk
from launcher.plan.schema import Plan
from launcher.render.files import GENERATED, Installation, generated_files
from launcher.run.folder import RunFolder
from launcher.schedulers import scheduler_of
from launcher.spec.run_as_model import stage_folders
from launcher.spec.schema import Spec
from launcher.units import size


def this_installation() -> Installation:
    torch = importlib.util.find_spec("torch")
    torchrun = Path(torch.origin).parent / "distributed/run.py" if torch and torch.origin else None
    return Installation(
        sys.executable, torchrun is not None and "--shutdown-timeout" in torchrun.read_text(encoding="utf-8")
    )


def check_unused(path: Path, replace_plan: bool = False) -> None:
    """A run folder is never overwritten. With `replace_plan`, one that was only ever planned may be."""
    folder = RunFolder(path)
    if (has_stages := bool(stage_folders(path))) or folder.plan_file.exists():
        if has_stages or not (replace_plan and folder.status().state == "planned" and not folder.metrics_file.exists()):
            raise Refusal(
                f"{path} already holds a run.",
                f"Continue it with `launch resume {path}`, or choose another output_dir.",
            )
    elif path.exists() and (not path.is_dir() or any(entry != folder.control for entry in path.iterdir())):
        raise Refusal(
            f"{path} exists and is not an empty folder.", "Choose another, so that nothing in it is overwritten."
        )


def check_disk(plan: Plan, path: Path) -> None:
    held = sum(file.stat().st_size for file in RunFolder(path).checkpoints.rglob("*") if file.is_file())
    if plan.spec.memory.must_fit and (free := free_disk(path) + held) < plan.disk_bytes:
        raise Refusal(
            f"checkpoints and the result need {size(plan.disk_bytes)}, and the disk of {path} has {size(free)}.",
            "Point output_dir or hardware.runs_dir elsewhere, or lower checkpoint.keep.",
            "To try it anyway: memory.must_fit=false.",
        )


def fresh_path(spec: Spec, label: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", label)[:80] + time.strftime("-%Y%m%d-%H%M%S")
    paths = (Path(spec.hardware.runs_dir, name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def new_folder(spec: Spec, label: str) -> RunFolder:
    """`output_dir`, or a folder of a new name. The name is settled here, once, and never by each rank."""
    try:
        while True:
            path = Path(spec.output_dir) if spec.output_dir else fresh_path(spec, label)
            if path.is_symlink() and not path.exists():
                raise Refusal(f"{path} is a link to nothing.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # another launch took the name in the same second
                path.mkdir()
                return RunFolder(path)
            if spec.output_dir:
                return RunFolder(path)
    except OSError as error:
        raise Refusal(
            f"cannot make the run folder {error.filename}: {error.strerror}.", "Set output_dir or hardware.runs_dir."
        ) from None


def _covering_later_stages(folder: RunFolder, plan: Plan) -> Plan:
    """One job runs them too, so it asks for the most RAM and cores that any needs."""
    plans = [plan, *(each.plan() for each in folder.later_stages())]
    offload = next((each.offload for each in plans if each.offload != "none"), "none")
    return plan.model_copy(update={"host_peak_bytes": max(each.host_peak_bytes for each in plans), "offload": offload})


def write_plan(folder: RunFolder, plan: Plan, with_job_script: bool = False) -> None:
    """Without `with_job_script`, one that is there stays as it is, since users edit it."""
    files = generated_files(plan, folder.path, this_installation())
    if with_job_script:
        scheduler = scheduler_of(plan.spec.hardware)
        files = {
            scheduler.script_name: scheduler.render(_covering_later_stages(folder, plan), folder.path, sys.executable)
        } | files
    try:
        folder.logs.mkdir(exist_ok=True)  # without it, a Slurm job dies with no log
        for name, text in files.items():
            write_atomically(folder.path / name, text)
        for name in set(GENERATED) - files.keys():
            (folder.path / name).unlink(missing_ok=True)
    except OSError as error:
        raise Refusal(f"cannot write to {folder.path}: {error.strerror}.") from None
