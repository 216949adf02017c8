"""The steps that a job's own script takes: to size the job, to begin an attempt, and to end it."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.api import stages
from launcher.api.display import Display
from launcher.api.planning import plan_to_go_on, prepared_plan, write_run
from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory
from launcher.plan.layout import check_early
from launcher.plan.schema import Plan
from launcher.run.checkpoints import newest_complete
from launcher.run.create import check_disk, check_unused, new_folder
from launcher.run.folder import RunFolder
from launcher.run.replan import plan_smaller
from launcher.run.summary import job_state
from launcher.run.supervise import conclude
from launcher.schedulers import scheduler_of
from launcher.schedulers.base import Allocation, RunningJob
from launcher.spec.compose import compose, compose_stages, label
from launcher.spec.layers import key_of
from launcher.spec.schema import Spec
from launcher.spec.stages import Stages
from launcher.tasks import kind_of

_MOST_IDLE_RESTARTS = 3


def _plan_new(job: RunningJob, folder: RunFolder, spec: Spec, inventory: Inventory, display: Display) -> Plan:
    check_unused(folder.path)
    check_early(spec, inventory)
    plan = prepared_plan(job.as_allocated(spec, inventory), inventory, display)
    check_disk(plan, folder.path)
    new_folder(spec, "")
    return plan


def _plan_again(job: RunningJob, folder: RunFolder, inventory: Inventory, restarted: bool, display: Display) -> Plan:
    old, status = folder.plan(), folder.status()
    if status.job != job.id and job_state(folder):
        raise Refusal(f"{folder.path} belongs to job {status.job}, which has not ended.")
    if status.after and (before := RunFolder(Path(status.after)).status().state) != "finished":
        raise Refusal(
            f"this run waits for {status.after}, which is {before}.", "Finish that one, then `launch resume` this one."
        )
    same = [card.name for card in inventory.cards] == [rank.device for rank in old.ranks if rank.gpu_index]
    if (
        restarted
        and old.data
        and old.hosts
        and same
        and old.ranks_per_node == tuple(node.ranks for node in inventory.nodes)
    ):
        ranks = tuple(rank.model_copy(update={"gpu_uuid": None}) for rank in old.ranks)
        return old.model_copy(update={"hosts": tuple(node.host for node in inventory.nodes), "ranks": ranks})
    with suppress(OSError):
        os.chdir(old.working_dir)
    spec = old.spec.replace({"output_dir": str(folder.path)})
    # Or planning would save edited code over the run's copy of its task.
    spec = kind_of(spec).with_saved_code(folder, spec) if newest_complete(folder) else spec
    return plan_to_go_on(folder, old, spec, inventory, False, display)[0]


def _count_restart(folder: RunFolder, restarted: bool) -> dict[str, int]:
    status, saved = folder.status(), newest_complete(folder)
    step = saved.step if saved else 0
    idle = status.idle_restarts + 1 if restarted and step == status.began_at_step else 0
    if idle > _MOST_IDLE_RESTARTS:
        raise Refusal(
            f"the job was restarted {idle} times without getting past step {step}.",
            "Give it more time, a longer grace, or a shorter checkpoint.every.",
        )
    return {"idle_restarts": idle, "began_at_step": step}


def _needs_default_recipe(overrides: list[str]) -> bool:
    given = set(map(key_of, overrides))
    return not ({"recipe", "task.target"} & given or {"model.name", "data.path"} <= given)


def _folder_and_spec(job: RunningJob, run: str | None, overrides: list[str]) -> tuple[RunFolder, Spec, Stages]:
    """The stages are given only where they are still to be planned."""
    if run:
        folder = RunFolder.existing(run).current_stage()
        return folder, folder.plan().spec, {}
    recipe = ["recipe=quickstart"] if _needs_default_recipe(overrides) else []
    arguments = ["hardware=slurm", *recipe, *overrides]
    listed, name = compose_stages(arguments), f"{label(arguments)}-job{job.first_id}"
    spec = next(iter(listed.values())) if listed else compose(arguments)
    folder = RunFolder(Path(spec.output_dir or Path(spec.hardware.runs_dir, name)))
    if listed and (first := RunFolder(folder.path / next(iter(listed)))).status().job == job.id:
        return _folder_and_spec(job, str(first.path), [])
    there = {"output_dir": str(folder.path)}
    return folder, spec.replace(there), {name: each.replace(there) for name, each in listed.items()}


def _plan_stages(job: RunningJob, listed: Stages, inventory: Inventory, display: Display) -> tuple[RunFolder, Plan]:
    """Returns the first."""
    check_early(next(iter(listed.values())), inventory)
    listed = {name: job.as_allocated(spec, inventory) for name, spec in listed.items()}
    folder = stages.write_all(listed, stages.prepared_plans(listed, inventory, display), "", job.has_script)
    return folder, folder.plan()


def size(job: RunningJob, run: str | None, overrides: list[str], script: str, display: Display) -> list[object]:
    """What the script needs to start its steps, or the word that another job takes this one's place."""
    hardware = _folder_and_spec(job, run, overrides)[1].hardware
    if told := job.replace_if_short(hardware, script, overrides):
        display.say(told)
        return ["resubmitted"]
    return [*job.step_options()]


def begin(job: RunningJob, run: str | None, overrides: list[str], surveys: str, display: Display) -> list[object]:
    """Plans for the nodes that the job has. Returns the run folder, and the address and port where its ranks meet."""
    folder, spec, listed = _folder_and_spec(job, run, overrides)
    scheduler = scheduler_of(spec.hardware)
    if not run and _needs_default_recipe(overrides):
        display.say(
            f"No recipe was named, so whatever the arguments do not set comes from recipe=quickstart. "
            f"This trains {spec.model.name} on {', '.join(source.path or '' for source in spec.data.entries)}."
        )
    scheduler.check_path(folder.path)
    with _noting_refusals(job, folder):
        allocation = job.allocation(surveys, spec.hardware)
    is_planned = bool(run or folder.stages() or (job.is_restarted and folder.status().job == job.id))
    folder = plan_attempt(job, folder, spec, listed, is_planned, allocation, display)
    return [folder.path, allocation.head_address, allocation.port]


@contextmanager
def _noting_refusals(job: RunningJob, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if folder.status().job == job.id:
            folder.set_status(state="failed", failure=str(refusal))
        raise


def plan_attempt(
    job: RunningJob,
    folder: RunFolder,
    spec: Spec,
    listed: Stages,
    is_planned: bool,
    allocation: Allocation,
    display: Display,
) -> RunFolder:
    """Returns the folder, or that of the first of the `listed` stages, ready for its workers."""
    restarted = job.is_restarted and folder.status().job == job.id
    with _noting_refusals(job, folder):
        counts = _count_restart(folder, restarted)
        if listed:
            folder, plan = _plan_stages(job, listed, allocation.inventory, display)
        elif is_planned:
            plan = _plan_again(job, folder, allocation.inventory, restarted, display)
        else:
            plan = _plan_new(job, folder, spec, allocation.inventory, display)
    with folder.claim("launcher", "workers"):
        lacks_script = job.has_script and not (folder.path / scheduler_of(spec.hardware).script_name).exists()
        write_run(folder, plan, with_job_script=lacks_script)
        folder.begin_attempt()
        folder.set_status(state="starting", job=job.id, after=None, **counts)
    display.plan(plan)
    display.say(f"\nRun folder: {folder.path}")
    return folder


def end(job: RunningJob, folder: RunFolder, signalled: bool, display: Display) -> str | None:
    """What the script does next, or None if the run failed."""
    if failure := conclude(folder, folder.logs / "torchrun.log"):
        if told := plan_smaller(folder, failure):
            display.say(told)
            folder.begin_attempt()
            folder.set_status(state="starting")
            return "again"
        display.say(f"\nThe run failed: {failure.text(folder)}")
        return None
    if folder.placement_file.exists():
        display.placement(folder)
    is_asked = folder.stop_file.exists()
    by_the_user = is_asked and bool(folder.stop_file.read_text())
    if following := folder.next_stage():
        folder = following
        if not (signalled or is_asked):
            folder.set_status(state="starting", job=job.id)
            return "stage"
    elif folder.status().state == "finished":
        return "done"
    if signalled and not by_the_user:
        folder.set_status(state="queued", job=job.id)
        display.say("The job goes back to the queue, and will go on from this checkpoint.")
        return "requeue"
    if job.has_script:
        display.say(f"Continue with: launch resume {shlex.quote(str(folder.path))}")
    return "done"
