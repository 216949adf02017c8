"""`launch runs`"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launcher.cli.screen import say, show, table
from launcher.errors import Refusal
from launcher.run.folder import RunFolder
from launcher.run.summary import summarise
from launcher.spec.compose import compose_hardware
from launcher.spec.dump import differences
from launcher.spec.schema import Spec


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "where", nargs="*", metavar="FOLDER", help="a folder of runs, or hardware=NAME for that site's (./runs)"
    )


def _swept_values(folders: Sequence[RunFolder]) -> dict[Path, str]:
    """A sweep's runs are the numbered folders in its own."""
    sweeps: dict[Path, dict[Path, Spec]] = {}
    for folder in folders:
        with suppress(Refusal):  # its row says so
            if folder.path.name.isdigit():
                sweeps.setdefault(folder.path.parent, {})[folder.path] = folder.plan().spec
    return {
        path: told for runs in sweeps.values() for path, told in zip(runs, differences([*runs.values()]), strict=True)
    }


def show_runs(folders: Sequence[RunFolder], names: Sequence[str]) -> None:
    numbers, swept = ("step", "loss", "eval loss"), _swept_values(folders)
    drawn = table("run", "began", "state", *numbers, "objective", "model", "strategy", right=numbers)
    for folder, name in zip(folders, names, strict=True):
        try:
            each = summarise(folder)
        except Refusal as refusal:
            drawn.add_row(name, "", "unreadable", "", "", "", "", refusal.problem)
            continue
        varied = "" if "=" in name else swept.get(folder.path, "")
        drawn.add_row(
            f"{name} {varied}".strip(),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.began)),
            each.state,
            f"{each.step}/{each.steps or '?'}",
            *each.outcomes,
            each.objective,
            each.model,
            f"{each.strategy} on {each.devices}",
        )
    show(drawn)


def run(options: Namespace) -> None:
    keys = [word for word in options.where if word.startswith("hardware") and "=" in word]
    roots = [word for word in options.where if word not in keys] or [compose_hardware(keys).runs_dir]
    plans = [
        plan
        for root in roots
        for pattern in ("*/plan.json", "*/*/plan.json")
        for plan in Path(root).expanduser().glob(pattern)
    ]
    paths = [plan.parent for plan in sorted(plans, key=lambda plan: plan.stat().st_mtime)]
    if paths:
        show_runs([RunFolder(path) for path in paths], [str(path) for path in paths])
    else:
        say(f"No runs in {', '.join(roots)}.")
