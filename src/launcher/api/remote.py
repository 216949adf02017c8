"""Jobs that share no files with this machine. The folder here holds their plan, and they hold the run."""

import json
import shutil
from pathlib import Path

from launcher.api import submitting
from launcher.api.display import Display
from launcher.api.planning import plan_only
from launcher.errors import Refusal
from launcher.files import write_atomically
from launcher.hardware.inventory import take_inventory
from launcher.plan.schema import Plan
from launcher.run.create import check_unused, new_folder, write_plan
from launcher.run.folder import RunFolder
from launcher.run.summary import summarise
from launcher.schedulers import scheduler_of
from launcher.schedulers.base import STAGES_SENT, sent_stages
from launcher.spec.keys import all_keys
from launcher.spec.schema import Spec
from launcher.spec.stages import Stages
from launcher.tasks.earlier_runs import with_stand_ins


def is_remote(spec: Spec) -> bool:
    return not scheduler_of(spec.hardware).shares_files


def job_plan(spec: Spec, stages: Stages) -> Plan:
    """Nothing is fetched here. With `stages`, it is the first one's, and asks for the most that any needs."""
    scheduler_of(spec.hardware).require(spec.hardware)
    inventory = take_inventory(spec.hardware, to_run_here=False, elsewhere=True)
    later = [with_stand_ins(each, stages, for_unmerged=True) for each in list(stages.values())[1:]]
    plans = [plan_only(each, inventory) for each in (spec, *later)]
    most = {name: max(getattr(each, name) or 0 for each in plans) for name in ("host_peak_bytes", "checkpoint_bytes")}
    return plans[0].model_copy(update={"spec": spec, "data": None, **most})


def submit(plan: Plan, stages: Stages, name: str, display: Display) -> RunFolder:
    check_unused((folder := new_folder(plan.spec, name)).path)
    try:
        if stages:
            specs = {name: spec.model_dump(mode="json") for name, spec in stages.items()}
            write_atomically(folder.path / STAGES_SENT, json.dumps(specs))
        write_plan(folder, plan, with_job_script=True)
        submitting.send(folder, None, display)
    except Refusal:
        shutil.rmtree(folder.path)  # it holds only what was just generated
        raise
    return folder


def _check_same_place(folder: RunFolder, old: Plan, spec: Spec) -> None:
    scheduler = scheduler_of(old.spec.hardware)
    if scheduler.shares_files:
        raise Refusal(f"the job could not see {folder.path}.", "Go on with hardware that shares this folder.")
    place, moved = scheduler.place_of(old, folder.path), old.model_copy(update={"spec": spec})
    if not is_remote(spec) or scheduler.place_of(moved, folder.path) != place:
        raise Refusal(
            f"the run is in {place}, which that hardware does not see.",
            "To move it, copy that folder and resume the copy, or resume from the URL of its checkpoint.copy_to.",
        )


def resume(
    folder: RunFolder, spec: Spec, given: list[str], allow_changes: bool, no_start: bool, display: Display
) -> None:
    """The job checks the changes against its checkpoint, and fails at once if it refuses them."""
    _check_same_place(folder, old := folder.plan(), spec)
    state = summarise(folder).state
    if state in ("queued", "running"):
        raise Refusal(f"{folder.path} has job {folder.status().job}, which is {state}.", "`launch stop` ends it.")
    if state == "finished" and spec.train == old.spec.train:
        display.say(f"{folder.path} has finished. To train on, give a larger train.steps.")
        return
    changed = [key for key in all_keys() if key in given or spec.get(key) != old.spec.get(key)]
    changed = [key for key in (*old.resumed_with, *changed) if not key.startswith(("hardware.", "output_dir"))]
    stages = {name: each.replace({"hardware": spec.hardware}) for name, each in sent_stages(folder.path).items()}
    kept = {"run_id": old.run_id, "working_dir": old.working_dir}
    asked = {"resumed_with": tuple(dict.fromkeys(changed)), "allows_changes": allow_changes}
    display.plan(plan := job_plan(spec, stages).model_copy(update=kept | asked))
    write_plan(folder, plan, with_job_script=True)
    if not no_start:
        submitting.send(folder, None, display)


def refuse_here(folder: RunFolder) -> None:
    """For what needs the checkpoints."""
    plan = folder.plan()
    if is_remote(plan.spec):
        place = scheduler_of(plan.spec.hardware).place_of(plan, Path(folder.path))
        raise Refusal(
            f"the checkpoints of {folder.path} are in {place}.", "Run this there, or on a copy of that folder."
        )
