"""`launch rehearse`"""

import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

from launcher.cli.main import DONE
from launcher.cli.plan import plan_only
from launcher.cli.plan_view import show_plan
from launcher.cli.screen import say
from launcher.cli.train import checked_plan, train
from launcher.spec.compose import compose

_CANNOT_SHOW = (
    "GPU memory and speed, CUDA kernels and NCCL, the network between nodes, or how well the real model learns"
)


def run(options: Namespace) -> int:
    spec = compose(options.overrides)
    plan = plan_only(spec)
    show_plan(plan)
    from launcher.plan.rehearsal import stage

    scratch = Path(tempfile.mkdtemp(prefix="launch-rehearsal-"))
    code = None
    try:
        small, notes = stage(plan, scratch)
        say("\nRehearsal", "bold")
        for note in notes:
            say(f"  {note}")
        code = train(checked_plan(small), "rehearsal")[1]
    finally:
        if code in (DONE, None):  # a failure's logs stay
            shutil.rmtree(scratch)
    if code == DONE:
        say(f"\nThe rehearsal passed, and its files are removed. It cannot show {_CANNOT_SHOW}.")
    return code
