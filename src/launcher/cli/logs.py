"""`launch logs`"""

import subprocess
from argparse import ArgumentParser, Namespace

from launcher.errors import Refusal
from launcher.run.folder import RunFolder
from launcher.schedulers import scheduler_of


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="the run folder")
    parser.add_argument("--node", type=int, default=0, help="by default the first, which has the plan and the steps")
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing as it grows")


def run(options: Namespace) -> None:
    folder = RunFolder.existing(options.run)
    plan, job = folder.plan(), folder.status().job
    if not 0 <= options.node < plan.nodes:
        raise Refusal(f"--node is from 0 to {plan.nodes - 1} in this run.")
    scheduler = scheduler_of(plan.spec.hardware)
    if job and not scheduler.shares_files:
        return scheduler.show_log(job, options.node, options.follow)
    first_rank = sum(plan.ranks_per_node[: options.node])
    files = [
        *(folder.logs.glob(f"*-{job}.out") if not options.node else ()),
        *folder.logs.glob(folder.log(first_rank).name),
    ]
    if not files:
        raise Refusal(f"{folder.path} has no log yet.")
    subprocess.run(["tail", "--lines=+1", *(["--follow"] if options.follow else []), *files], check=False)
