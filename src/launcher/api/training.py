"""Running a planned folder to its end on this machine."""

import shlex

from launcher.api.display import Display
from launcher.api.planning import inventory_for_new_run, plan_to_train_here, write_run
from launcher.errors import RunFailed
from launcher.plan.schema import Plan
from launcher.run.create import check_unused, new_folder
from launcher.run.failure import Failure
from launcher.run.folder import RunFolder
from launcher.run.replan import plan_smaller
from launcher.run.starting import Standby, standing_by
from launcher.run.supervise import Interrupted, supervise
from launcher.spec.schema import Spec


def plan_and_train(spec: Spec, name: str, display: Display) -> RunFolder:
    inventory = inventory_for_new_run(spec)
    with standing_by(spec, inventory) as standby:
        display.plan(plan := plan_to_train_here(spec, display, inventory))
        return train_anew(plan, name, display, standby)


def train_anew(plan: Plan, name: str, display: Display, standby: Standby | None = None) -> RunFolder:
    folder = new_folder(plan.spec, name)
    with folder.claim("launcher"):
        check_unused(folder.path)
        write_run(folder, plan)
        display.say(f"\nRun folder: {folder.path}")
        train_in(folder, display, standby)
    return folder


def train_in(folder: RunFolder, display: Display, standby: Standby | None = None) -> None:
    """The caller holds the folder's launcher lock."""
    resume = f"launch resume {shlex.quote(str(folder.path))}"
    try:
        while (failure := _attempt(folder, display, standby)) and (told := plan_smaller(folder, failure)):
            display.warn(told)
    except Interrupted:
        folder.set_status(state="stopped")
        display.say(f"Stopped at once. Continue from the last checkpoint with: {resume}")
        raise KeyboardInterrupt from None
    if failure:
        raise RunFailed(failure.text(folder), folder.path)
    if folder.status().state == "stopped":
        display.say(f"Continue with: {resume}")


def _attempt(folder: RunFolder, display: Display, standby: Standby | None) -> Failure | None:
    with display.training(folder) as listener:
        return supervise(folder, listener, standby)
