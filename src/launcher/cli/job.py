"""`launch job`: the steps that a batch script runs. What it prints for the user goes to standard error."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

from launcher.api import in_job
from launcher.api.in_pods import run_pod
from launcher.cli.display import Screen
from launcher.cli.main import DONE, FAILED
from launcher.errors import Refusal
from launcher.run.folder import RunFolder
from launcher.schedulers import require_job
from launcher.schedulers.base import PodJob


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("step", choices=["size", "survey", "begin", "end", "pod"])
    parser.add_argument("--script", help="the batch script, in case it must be submitted again")
    parser.add_argument("--run", help="the run folder, if it exists already")
    parser.add_argument("--requeue", action="store_true", help="Slurm has warned that the job's time is ending")


def run(options: Namespace) -> int:
    job = require_job()
    if isinstance(job, PodJob) != (options.step == "pod"):
        raise Refusal(f"`launch job {options.step}` is for another scheduler's jobs.")
    if isinstance(job, PodJob):
        return run_pod(job, Screen())
    with redirect_stdout(sys.stderr):
        if options.step == "survey":
            lines: list[object] = [job.survey()]
        elif options.step == "size":
            lines = in_job.size(job, options.run, options.overrides, options.script, Screen())
        elif options.step == "begin":
            lines = in_job.begin(job, options.run, options.overrides, sys.stdin.read(), Screen())
        else:
            lines = [in_job.end(job, RunFolder.existing(options.run), options.requeue, Screen())]
    if lines == [None]:
        return FAILED
    print(*lines, sep="\n")
    return DONE
