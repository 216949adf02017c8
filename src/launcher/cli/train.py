"""`launch KEY=VALUE…`"""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from launcher.cli.main import DONE
from launcher.cli.plan_view import show_plan
from launcher.cli.runs import show_runs
from launcher.cli.screen import say
from launcher.cli.steps import inventory_here, prepared_plan
from launcher.cli.sweep import sweep_plans
from launcher.cli.watch import watch
from launcher.plan.schema import Plan
from launcher.run.create import check_disk, check_unused, new_folder, write_plan
from launcher.run.folder import RunFolder
from launcher.spec.compose import compose, label
from launcher.spec.schema import Spec


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as train.lr=1e-4,2e-4")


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


def _sweep(arguments: list[str]) -> int:
    root, plans = sweep_plans(arguments, checked_plan)
    folders, worst = [], DONE
    for index, (name, plan) in enumerate(plans):
        say(f"\nRun {index + 1} of {len(plans)}: {name}", "bold")
        folder, code = train(plan, name)
        folders.append(folder)
        worst = max(worst, code)
        if folder.status().state == "stopped":  # by the user, who means the whole sweep
            break
    say("")
    show_runs(folders, [f"{index}: {name}" for index, (name, _) in enumerate(plans[: len(folders)])])
    say(f"\nOverlay the curves with: launch report {shlex.quote(str(root))}")
    return worst


def run(options: Namespace) -> int:
    if options.multirun:
        return _sweep(options.overrides)
    plan = checked_plan(compose(options.overrides))
    show_plan(plan)
    return train(plan, label(options.overrides))[1]
