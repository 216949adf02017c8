"""`many_runs.py SECONDS_EACH FOLDER...`: a worker that trains folders in turn, so that it pays for its imports once."""

import faulthandler
import os
import signal
import sys
import traceback

from launcher.run.folder import RunFolder
from launcher.run.lifetime import die_with_parent
from launcher.train.watchdog import Watchdog
from launcher.train.worker import join, train

die_with_parent()
faulthandler.register(signal.SIGALRM, chain=True)  # shows where a run hung; the signal then ends the process
rank = int(os.environ.get("RANK", 0))
for path in sys.argv[2:]:
    signal.alarm(int(sys.argv[1]))
    folder = RunFolder(path)
    plan = folder.plan()
    print(f"rank {rank}: {path}", file=sys.stderr, flush=True)
    if rank == 0:
        folder.begin_attempt()
    watchdog = Watchdog(folder, plan, rank)
    group = join(plan, watchdog)
    try:
        train(folder, plan, group, watchdog, sys.stdout)
    except Exception:  # so that only this run's tests fail
        (folder.path / "error.txt").write_text(traceback.format_exc())
    watchdog.sign_out("done")
    group.barrier()
sys.stdout.flush()
os._exit(0)
