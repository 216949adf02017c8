"""A recipe's stages: all are planned before the first starts, and each has its run folder from then on.

A later stage is planned with stand-ins for the results that it needs, and again when its turn comes.
"""

import json
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.api import submitting
from launcher.api.display import Display
from launcher.api.planning import inventory_here, plan_ahead, plan_only, plan_to_go_on, prepared_plan, write_run
from launcher.api.training import train_in
from launcher.errors import Refusal
from launcher.files import write_atomically
from launcher.hardware.inventory import Inventory
from launcher.plan.schema import Plan
from launcher.run.create import check_disk, check_unused, new_folder, write_plan
from launcher.run.folder import RunFolder
from launcher.schedulers import scheduler_of
from launcher.spec.compose import compose
from launcher.spec.layers import Override, key_of
from launcher.spec.run_as_model import STAGES_FILE
from launcher.spec.schema import Spec
from launcher.spec.stages import Stages
from launcher.tasks.earlier_runs import with_stand_ins

Plans = dict[str, Plan]
_LAYOUT = ("hardware", "strategy", "offload", "parallel.")


@contextmanager
def naming(stage: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"in the stage {stage}, {refusal.problem}", *refusal.details) from None


def _each_plan(stages: Stages, first: Callable[[Spec], Plan], later: Callable[[Spec], Plan]) -> Plans:
    plans: Plans = {}
    for name, spec in stages.items():
        with naming(name):
            plans[name] = later(with_stand_ins(spec, stages, for_unmerged=True)) if plans else first(spec)
    return plans


def plans_only(stages: Stages) -> Plans:
    return _each_plan(stages, plan_only, plan_only)


def _root(stages: Stages) -> Path:
    spec = next(iter(stages.values()))
    if spec.output_dir:
        check_unused(Path(spec.output_dir))
    return Path(spec.output_dir or spec.hardware.runs_dir)


def _check_disk(stages: Stages, plans: Plans, root: Path) -> None:
    """A stage that needs an adapter merged writes a whole model too."""
    needed = sum(plan.disk_bytes for plan in plans.values())
    for plan in (plans[name] for name, spec in stages.items() if spec.model.merge is True):
        needed += plan.model.parameters * (4 if plan.precision == "fp32" else 2)
    check_disk(next(iter(plans.values())).model_copy(update={"disk_bytes": needed}), root)


def prepared_plans(stages: Stages, inventory: Inventory, display: Display) -> Plans:
    """With every stage's data tokenised, its rewards tried and any other models fetched."""
    root = _root(stages)
    plans = _each_plan(
        stages, lambda spec: prepared_plan(spec, inventory, display), lambda spec: plan_ahead(spec, inventory, display)
    )
    _check_disk(stages, plans, root)
    return plans


def show(plans: Plans, display: Display) -> None:
    for number, (name, plan) in enumerate(plans.items(), 1):
        display.say(f"\nStage {number} of {len(plans)}: {name}")
        display.plan(plan)


def write_all(stages: Stages, plans: Plans, name: str, with_job_scripts: bool) -> RunFolder:
    """Returns the first one's folder."""
    first = next(iter(stages))
    root = new_folder(stages[first], name).path
    check_unused(root)
    write_atomically(root / STAGES_FILE, json.dumps({"format": 1, "stages": list(stages)}, indent=2) + "\n")
    for stage, plan in reversed(plans.items()):  # a job script has to cover the stages after its own
        spec = (plan.spec if stage == first else stages[stage]).replace({"output_dir": str(root / stage)})
        planned = plan.model_copy(update={"spec": spec} | ({} if stage == first else {"data": None}))
        write_run(new_folder(spec, ""), planned, with_job_scripts)
    return RunFolder(root / first)


def train_all(stages: Stages, name: str, display: Display) -> RunFolder:
    """Returns the folder of the last stage that began."""
    plans = prepared_plans(stages, inventory_here(next(iter(stages.values()))), display)
    show(plans, display)
    folder = write_all(stages, plans, name, with_job_scripts=False)
    with folder.claim("launcher"):
        display.say(f"\nRun folder: {folder.path}")
        train_in(folder, display)
    return train_following(folder, display)


def train_following(folder: RunFolder, display: Display) -> RunFolder:
    """The stages after this one, for as long as each finishes. Returns the last that began."""
    while following := folder.next_stage():
        if folder.stop_file.exists():  # it was asked to stop during its last step
            display.say(f"Continue with: launch resume {shlex.quote(str(following.path))}")
            break
        folder, old = following, following.plan()
        spec = old.spec.replace({"output_dir": str(folder.path)})
        display.say(f"\nStage {folder.path.name}")
        with folder.claim("launcher"), naming(folder.path.name):
            plan, _ = plan_to_go_on(folder, old, spec, inventory_here(spec), False, display)
            display.plan(plan)
            write_run(folder, plan)
        with folder.claim("launcher"):
            train_in(folder, display)
    return folder


def move_following(folder: RunFolder, overrides: list[Override]) -> None:
    """A stage that goes on with other hardware takes the later ones along."""
    changes = [each for each in overrides if key_of(each).startswith(_LAYOUT)]
    for later in folder.later_stages() if changes else ():
        old = later.plan()
        write_plan(later, old.model_copy(update={"spec": compose(changes, base=old.spec)}))
        (later.path / scheduler_of(old.spec.hardware).script_name).unlink(missing_ok=True)


def submit_all(stages: Stages, name: str, before: RunFolder | None, display: Display) -> RunFolder:
    """One job runs them all. Returns the first one's folder."""
    root = _root(stages)
    plans = _each_plan(
        stages,
        lambda spec: submitting.job_plan(spec, display, waits=bool(before)),
        lambda spec: submitting.job_plan(spec, display, has_stand_ins=True),
    )
    _check_disk(stages, plans, root)
    for at, stage in enumerate(plans):
        plans[stage] = submitting.with_time_limit(plans[stage], list(plans.values())[at:])
    show(plans, display)
    folder = write_all(stages, plans, name, with_job_scripts=True)
    try:
        submitting.send(folder, before, display)
    except Refusal:
        shutil.rmtree(folder.path.parent)  # it holds only what was just generated
        raise
    return folder
