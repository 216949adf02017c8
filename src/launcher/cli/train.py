"""`launch KEY=VALUE…`"""

from argparse import Namespace
from pathlib import Path

from launcher.cli.plan_view import show_plan
from launcher.cli.screen import say
from launcher.cli.steps import inventory_here, prepared_plan
from launcher.cli.watch import watch
from launcher.plan.schema import Plan
from launcher.run.create import check_disk, check_unused, new_folder, write_plan
from launcher.run.folder import RunFolder
from launcher.spec.compose import compose, label
from launcher.spec.schema import Spec


def checked_plan(spec: Spec) -> Plan:
    if spec.output_dir:
        check_unused(Path(spec.output_dir))
    plan = prepared_plan(spec, inventory_here(spec))
    check_disk(plan, Path(spec.output_dir or spec.hardware.runs_dir))
    return plan


def train(plan: Plan, name: str) -> tuple[RunFolder, int]:
    folder = new_folder(plan.spec, name)
    with folder.claim("launcher"):
        check_unused(folder.path)
        write_plan(folder, plan)
        say(f"\nRun folder: {folder.path}")
        return folder, watch(folder)


def run(options: Namespace) -> int:
    plan = checked_plan(compose(options.overrides))
    show_plan(plan)
    return train(plan, label(options.overrides))[1]
