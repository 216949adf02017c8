"""`launch runs`"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from launcher.cli.screen import say, show, table
from launcher.errors import Refusal
from launcher.run.folder import RunFolder
from launcher.run.summary import summarise
from launcher.spec.compose import compose_hardware


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "where", nargs="*", metavar="FOLDER", help="a folder of runs, or hardware=NAME for that site's (./runs)"
    )


def show_runs(folders: Sequence[RunFolder], names: Sequence[str]) -> None:
    drawn = table("run", "state", "step", "loss", "eval loss", "model", "strategy", right=("step", "loss", "eval loss"))
    for folder, name in zip(folders, names, strict=True):
        try:
            each = summarise(folder)
        except Refusal as refusal:
            drawn.add_row(name, "unreadable", "", "", "", refusal.problem)
            continue
        losses = ("" if loss is None else f"{loss:.4f}" for loss in (each.loss, each.eval_loss))
        drawn.add_row(
            name,
            each.state,
            f"{each.step}/{each.steps or '?'}",
            *losses,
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
