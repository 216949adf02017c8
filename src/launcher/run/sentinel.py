"""`python -m launcher.run.sentinel RUN PID`: ends the lone worker that started it, if that freezes.

A worker that holds Python's lock cannot report that itself. In a job it has neither peers nor `launch` to do so.
"""

import os
import signal
import sys
import time
from pathlib import Path

from launcher.run.folder import RunFolder
from launcher.run.lifetime import die_with_parent
from launcher.run.liveness import WorkerWatch
from launcher.run.records import alarm_path

_LAST_WORDS = 5  # seconds for the worker to write its stack, or to end by itself


def watch(folder: RunFolder, worker: int) -> None:
    workers = WorkerWatch(folder)
    while not alarm_path(folder, hang=True).exists():
        time.sleep(1)
        for notice in workers.notices():
            print(notice, flush=True)
    time.sleep(_LAST_WORDS)
    os.kill(worker, signal.SIGKILL)


if __name__ == "__main__":
    die_with_parent()
    watch(RunFolder(Path(sys.argv[1])), int(sys.argv[2]))
