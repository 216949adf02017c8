"""`launch submit`"""

import shlex
from argparse import ArgumentParser, Namespace

from launcher.api import remote
from launcher.api.job import Job
from launcher.api.submitting import job_plan, predecessor, submit
from launcher.api.sweep import sweep_plans
from launcher.cli.display import Screen
from launcher.cli.screen import say
from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.spec.schema import Spec


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--after", metavar="RUN", help="start only when this run has finished")
    parser.add_argument("-m", "--multirun", action="store_true", help="submit a job for each of several values")


def run(options: Namespace) -> None:
    screen = Screen()
    if not options.multirun:
        Job(overrides=options.overrides, display=screen).submit(options.after)
        return
    before = predecessor(options.after)

    def plan_of(spec: Spec) -> Plan:
        if remote.is_remote(spec) and before:
            raise Refusal("--after is for Slurm, whose jobs can wait for each other.")
        return remote.job_plan(spec, {}) if remote.is_remote(spec) else job_plan(spec, screen, waits=bool(before))

    root, plans = sweep_plans(options.overrides, plan_of, screen)
    for name, plan in plans:
        if remote.is_remote(plan.spec):
            remote.submit(plan, {}, name, screen)
        else:
            submit(plan, name, before, screen)
    say(f"\nCompare them with: launch runs {shlex.quote(str(root))}")
