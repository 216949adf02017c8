"""`launch status`"""

import shlex
from argparse import ArgumentParser, Namespace

from launcher.cli.screen import say, show, table
from launcher.run.checkpoints import list_checkpoints
from launcher.run.folder import RunFolder
from launcher.run.summary import summarise
from launcher.units import size


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="the run folder")
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(options: Namespace) -> None:
    folder = RunFolder.existing(options.run)
    summary = summarise(folder)
    if options.json:
        print(summary.model_dump_json(indent=2))
        return
    rows = {
        "run": str(folder.path),
        "state": summary.state,
        "stages": ", ".join(f"{each.path.name} {summarise(each).state}" for each in folder.stages()),
        "suspended": summary.suspended and f"to go on: kill -CONT {' '.join(map(str, summary.suspended))}",
        "job": summary.job,
        "run folder": summary.place,
        "model": f"{summary.model} ({summary.method}), {summary.strategy} on {summary.devices}",
        "progress": summary.progress or "no step yet",
        "eval loss": summary.eval_loss is not None and f"{summary.eval_loss:.4f} at step {summary.eval_step}",
        "eval reward": summary.eval_reward is not None and f"{summary.eval_reward:.4f} at step {summary.eval_step}",
        "fp16": summary.skipped_steps and f"{summary.skipped_steps} steps skipped",
        "peak memory": summary.memory
        and f"{size(summary.memory[0])} predicted, {size(summary.memory[1])} measured ({summary.memory[2]})",
        "tokens/s": summary.speed and summary.speed[0] and "{:,.0f} predicted, {:,.0f} measured".format(*summary.speed),
        "checkpoints": not summary.place
        and (", ".join(each.path.name for each in reversed(list_checkpoints(folder))) or "none"),
        "result": summary.state == "finished" and not summary.place and str(folder.model),
    }
    drawn = table("", "")
    for name, value in rows.items():
        if value:
            drawn.add_row(name, str(value))
    show(drawn)
    if summary.failure:
        say(f"\nThe run failed: {summary.failure}")
    elif summary.state == "stopped":
        say(f"\nContinue with: launch resume {shlex.quote(str(folder.path))}")
