"""`launch submit`"""

import shlex
from argparse import ArgumentParser, Namespace

from launcher.api.job import Job
from launcher.api.submitting import job_plan, predecessor, submit
from launcher.api.sweep import sweep_plans
from launcher.cli.display import Screen
from launcher.cli.screen import say


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--after", metavar="RUN", help="start only when this run has finished")
    parser.add_argument("-m", "--multirun", action="store_true", help="submit a job for each of several values")


def run(options: Namespace) -> None:
    screen = Screen()
    if not options.multirun:
        Job(overrides=options.overrides, display=screen).submit(options.after)
        return
    before = predecessor(options.after)
    root, plans = sweep_plans(options.overrides, lambda spec: job_plan(spec, screen, waits=bool(before)), screen)
    for name, plan in plans:
        submit(plan, name, before, screen)
    say(f"\nCompare them with: launch runs {shlex.quote(str(root))}")
