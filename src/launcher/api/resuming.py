"""Going on with a run, here or in a new job, with whatever the user changes."""

import shlex
import sys
from contextlib import ExitStack

from launcher.api import remote
from launcher.api.display import Display
from launcher.api.planning import inventory_here, plan_to_go_on, write_run
from launcher.api.stages import move_following, train_following
from launcher.api.submitting import cluster_inventory, predecessor, send
from launcher.api.training import train_in
from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory, take_inventory
from launcher.plan.schema import Plan
from launcher.run import base_weights
from launcher.run.checkpoints import newest_complete
from launcher.run.copying import Copier
from launcher.run.create import write_plan
from launcher.run.folder import RunFolder
from launcher.run.results import point_result_at
from launcher.run.resume import check_overrides, refuse_to_overwrite, resumed_spec
from launcher.run.starting import standing_by
from launcher.run.summary import job_state
from launcher.schedulers import enclosing_job, scheduler_of
from launcher.spec.compose import compose
from launcher.spec.layers import Override, key_of
from launcher.spec.quantities import seconds
from launcher.spec.schema import Spec
from launcher.tasks import kind_of


def checked_spec(folder: RunFolder, old: Plan, spec: Spec, allow_changes: bool) -> tuple[Spec, list[str]]:
    """The one to go on with, where `spec` is what the user asks for; and what to tell them."""
    saved = newest_complete(folder)
    changes = check_overrides(old.spec, spec, saved.manifest(), allow_changes) if saved else []
    notes = [f"Changed {change}." for change in changes]
    kind, is_same_task = kind_of(spec), spec.task.target == old.spec.task.target
    if saved and is_same_task and (changed := kind.changed_code(folder, spec)):
        if allow_changes and all(path.exists() for path in changed):
            notes.append(f"Going on with the changed {changed[0]}.")
        else:
            notes.append(f"{changed[0]} has changed or gone, so the copy in {folder.task_source} is used.")
            spec = kind.with_saved_code(folder, spec)
    return resumed_spec(old.spec, spec, folder.status().steps if saved else None), notes


def _record_move(folder: RunFolder, old: Plan, spec: Spec, display: Display) -> None:
    saved = newest_complete(folder)
    if moved := base_weights.moved(old.spec, spec, saved.manifest()) if saved else []:
        with folder.claim("launcher"):
            write_plan(folder, old.model_copy(update={"spec": old.spec.replace({key: spec.get(key) for key in moved})}))
            point_result_at(folder, spec)
        display.say(f"Noted that the same weights are now at {moved[0]}={spec.get(moved[0])}")


def resume(folder: RunFolder, overrides: list[Override], allow_changes: bool, no_start: bool, display: Display) -> None:
    old, status = folder.plan(), folder.status()
    if "output_dir" in map(key_of, overrides):
        raise Refusal("a run goes on in its own folder.", "To branch it, copy the folder and resume the copy.")
    spec = compose(overrides, base=old.spec).replace({"output_dir": str(folder.path)})
    if remote.is_remote(old.spec) or remote.is_remote(spec):
        return remote.resume(folder, spec, list(map(key_of, overrides)), allow_changes, no_start, display)
    spec, notes = checked_spec(folder, old, spec, allow_changes)
    if status.state == "finished" and folder.model.is_dir() and spec.train == old.spec.train:
        _record_move(folder, old, spec, display)
        if spec.checkpoint.copy_to:
            (copier := Copier(folder, spec.checkpoint.copy_to, display.say)).begin()
            copier.finish(seconds(spec.hardware.hang_timeout))
        display.say(
            f"{folder.path} has finished its {folder.last_step()} steps. To train on, give a larger train.steps."
        )
        return
    refuse_to_overwrite(folder)
    if job := job_state(folder):
        raise Refusal(f"{folder.path} has job {status.job} in the queue: {job.text}.", "`launch stop` ends it.")
    new_hardware = "hardware" in map(key_of, overrides)
    in_a_job = enclosing_job() is not None
    submits = spec.hardware.is_cluster if new_hardware else bool(status.job or old.spec.hardware.is_cluster)
    submits = submits and not in_a_job and not no_start
    with folder.claim("launcher"), ExitStack() as stack:
        with folder.claim("workers"):
            pass
        if old.working_dir not in sys.path:  # where a task given as module:Class was found
            sys.path.insert(0, old.working_dir)
        inventory = _inventory(old, spec, submits, no_start)
        standby = None if submits or no_start else stack.enter_context(standing_by(spec, inventory))
        plan, more = plan_to_go_on(folder, old, spec, inventory, allow_changes, display)
        display.plan(plan)
        display.say("")
        has_job_script = submits or (folder.path / scheduler_of(spec.hardware).script_name).exists()
        move_following(folder, overrides)
        write_run(folder, plan, with_job_script=has_job_script and not _keeps_job_script(folder, old, spec))
        folder.set_status(state="stopped")  # whatever it was, it now has steps to go
        for note in notes + more:
            display.warn(note)
            folder.record_event("note", note)
        if no_start:
            display.say(
                f"To train: bash {shlex.quote(str(folder.path / 'torchrun.sh'))}"
                + (" HEAD_ADDRESS, on each node" if plan.nodes > 1 else "")
            )
        elif not submits:
            train_in(folder, display, standby)
    if submits:
        send(folder, predecessor(status.after), display)
    elif not no_start:
        train_following(folder, display)


def _inventory(old: Plan, spec: Spec, submits: bool, only_writes: bool) -> Inventory:
    if not submits:
        return take_inventory(spec.hardware, to_run_here=False) if only_writes else inventory_here(spec)
    if spec.hardware.devices_per_node == old.spec.hardware.devices_per_node == "auto":  # as after uneven nodes
        spec = spec.replace({"hardware.devices_per_node": min(old.ranks_per_node)})
    return cluster_inventory(spec)


def _keeps_job_script(folder: RunFolder, old: Plan, spec: Spec) -> bool:
    """It may have the user's edits. They hold as long as the hardware and the folder are the same."""
    scheduler = scheduler_of(spec.hardware)
    script = folder.path / scheduler.script_name
    same_needs = all(spec.get(key) == old.spec.get(key) for key in ("hardware", "strategy", "offload"))
    return same_needs and script.is_file() and scheduler.is_for(script.read_text(encoding="utf-8"), folder.path)
