"""`launch stop`"""

import shlex
import time
from argparse import ArgumentParser, Namespace

from launcher.cli.main import DONE, FAILED
from launcher.cli.screen import say
from launcher.errors import Refusal
from launcher.run import slurm
from launcher.run.folder import RunFolder
from launcher.run.summary import summarise

_ACTIVE = ("starting", "running")


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="the run folder")
    parser.add_argument("--no-wait", action="store_true", help="return without waiting for the checkpoint")


def run(options: Namespace) -> int:
    folder = RunFolder.existing(options.run)
    summary = summarise(folder)
    if summary.state == "queued" and (job := folder.status().job):
        slurm.cancel(job)
        folder.set_status(state="stopped")
        say(f"Cancelled job {job}, which had not begun to train.")
        return DONE
    if summary.state not in _ACTIVE and not folder.is_in_use():
        raise Refusal(f"{folder.path} is not running: it is {summary.state}.")
    say("Asked the run to save a checkpoint after this step and stop.")
    while summary.state in _ACTIVE or folder.is_in_use():
        folder.request_stop()  # again and again, since an attempt that is only beginning clears it
        if options.no_wait:
            return DONE
        time.sleep(0.5)
        summary = summarise(folder)
    if summary.failure:
        say(f"The run failed: {summary.failure}")
        return FAILED
    resume = f" Continue with: launch resume {shlex.quote(str(folder.path))}"
    say(f"The run is {summary.state} at step {summary.step}." + resume * (summary.state == "stopped"))
    return DONE
