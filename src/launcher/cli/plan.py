"""`launch plan`"""

import json
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from launcher.api import stages
from launcher.api.job import Job
from launcher.api.remote import is_remote
from launcher.cli.display import Screen
from launcher.cli.main import DONE, REFUSED
from launcher.cli.plan_view import show_alternatives, show_plan
from launcher.cli.screen import say
from launcher.errors import Refusal
from launcher.files import write_atomically
from launcher.plan.schema import Plan
from launcher.render import skypilot
from launcher.spec.sweep import expand


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print just the plan, as JSON")
    parser.add_argument("--out", metavar="DIR", type=Path, help="write the generated files here, ready to run")
    parser.add_argument("--skypilot", action="store_true", help="with --out, write a SkyPilot task too")
    parser.add_argument("-m", "--multirun", action="store_true", help="compare values such as hardware=2gpu,4gpu")


def _compare(options: Namespace) -> int:
    if options.out:
        raise Refusal("--out writes one plan, and -m makes several.", "Choose one, and plan that.")
    jobs = [(name or "the only plan", Job(overrides=overrides)) for name, overrides in expand(options.overrides)]
    if any(job.stages for _, job in jobs):
        raise Refusal("-m compares single runs, and the recipe has stages.", "Add stage=NAME.")
    outcomes: list[tuple[str, Plan | Refusal]] = []
    for name, job in jobs:
        try:
            outcomes.append((name, job.plan()))
        except Refusal as refusal:
            outcomes.append((name, refusal))
    if options.json:
        told = [
            {"overrides": name}
            | ({"plan": each.model_dump(mode="json")} if isinstance(each, Plan) else {"refusal": str(each)})
            for name, each in outcomes
        ]
        print(json.dumps(told, indent=2))
    else:
        show_alternatives(outcomes)
    return DONE if any(isinstance(each, Plan) for _, each in outcomes) else REFUSED


def _stages(job: Job, as_json: bool) -> int:
    plans = job.plans()
    if as_json:
        print(json.dumps({name: plan.model_dump(mode="json") for name, plan in plans.items()}, indent=2))
    else:
        stages.show(plans, job.display)
    return DONE


def run(options: Namespace) -> int:
    if options.multirun:
        return _compare(options)
    job = Job(overrides=options.overrides, display=Screen())
    if job.stages and not options.out:
        return _stages(job, options.json)
    if options.skypilot and not options.out:
        raise Refusal("--skypilot writes its task into the folder of --out.")
    plan = job.plan(options.out)
    if options.skypilot:
        write_atomically(task := Path(plan.spec.output_dir or "", skypilot.FILE), skypilot.sky_task(plan, task.parent))
    if options.json:
        print(plan.model_dump_json(indent=2))
        return DONE
    show_plan(plan)
    if options.out:
        folder = Path(plan.spec.output_dir or "")
        if is_remote(plan.spec):
            say(f"\nTo train: launch resume {shlex.quote(str(folder))}")
            return DONE
        each_node = " HEAD_ADDRESS, on each node" if plan.nodes > 1 else ""
        say(f"\nTo train: bash {shlex.quote(str(folder / 'torchrun.sh'))}{each_node}")
        if options.skypilot:
            say(f"With SkyPilot: sky jobs launch {shlex.quote(str(folder / skypilot.FILE))}")
        if plan.spec.hardware.is_cluster:
            say(f"With Slurm: sbatch {shlex.quote(str(folder / 'job.sbatch'))}")
    return DONE
