"""Starting a run's own `torchrun.sh`, following it, and stopping it."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.run.failure import Failure, diagnose
from launcher.run.folder import RunFolder
from launcher.run.journal import Tail, end_of
from launcher.run.lifetime import stop_signals
from launcher.run.liveness import WorkerWatch
from launcher.run.records import alarm_path, read_records
from launcher.run.starting import Standby, kill_tree, start_script

Listener = Callable[[dict[str, Any]], None]
"""Gets each event, and each step's metrics as an event of kind `step`."""

_POLL = 0.1
_GRACE = 10  # seconds for the other ranks to leave their records once one has failed


class Interrupted(Exception):
    """The user would not wait for a checkpoint."""


@contextmanager
def _stopping_on_signals(folder: RunFolder) -> Iterator[list[int]]:
    """The handler asks for the stop itself, since this process may be waiting on a paused terminal."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        folder.request_stop()

    is_main = threading.current_thread() is threading.main_thread()  # only that one gets signals
    before = {each: signal.signal(each, handle) for each in stop_signals()} if is_main else {}
    try:
        yield received
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


class _Feed:
    """Events and steps in order. Steps are followed from where the workers rewound the metrics to."""

    def __init__(self, folder: RunFolder, listener: Listener) -> None:
        self.folder, self.listener = folder, listener
        self.events = Tail(folder.events_file, end_of(folder.events_file))
        self.metrics: Tail | None = None
        self.steps: deque[dict[str, Any]] = deque()

    def _read_steps(self) -> None:
        self.steps.extend(self.metrics.read() if self.metrics else ())

    def _steps_through(self, last: float) -> None:
        self._read_steps()
        while self.steps and self.steps[0]["step"] <= last:
            self.listener({**self.steps.popleft(), "kind": "step"})

    def forward(self) -> None:
        self._read_steps()
        newest = self.steps[-1]["step"] if self.steps else 0
        for event in self.events.read():
            self._steps_through(event.get("step", 0))
            if event["kind"] == "began":
                self.metrics = Tail(self.folder.metrics_file, event["metrics_offset"])
            self.listener(event)
        self._steps_through(newest)


def supervise(folder: RunFolder, listener: Listener, standby: Standby | None = None) -> Failure | None:
    """Run one attempt to its end. The caller holds the folder's launcher lock."""
    folder.begin_attempt()
    folder.set_status(state="starting", job=None)
    log = folder.logs / "torchrun.log"
    feed, told, give_up_at = _Feed(folder, listener), False, None
    workers = WorkerWatch(folder)
    with log.open("wb") as output, _stopping_on_signals(folder) as signals:
        waiting = standby.hand_over(folder) if standby else None
        process = waiting or start_script([str(folder.path / "torchrun.sh")], output)
        try:
            while process.poll() is None and (give_up_at is None or time.monotonic() < give_up_at):
                time.sleep(_POLL)
                feed.forward()
                for notice in workers.notices():
                    listener({"kind": "note", "text": notice})
                if signals.count(signal.SIGINT) > 1:
                    raise Interrupted
                if signals and not told:
                    listener(
                        {
                            "kind": "note",
                            "text": "Stopping after this step, with a checkpoint. Ctrl-C again stops at once.",
                        }
                    )
                    told = True
                if give_up_at is None and any(alarm_path(folder, hang).exists() for hang in (False, True)):
                    give_up_at = time.monotonic() + _GRACE
        finally:
            if process.poll() is None:
                kill_tree(process)
            if standby and waiting:
                output.write(standby.output())
    feed.forward()
    return conclude(folder, log)


def conclude(folder: RunFolder, starter_log: Path | None) -> Failure | None:
    """The failure of an attempt that has ended, if it failed; it is kept in the run's status too."""
    if folder.status().state in ("finished", "stopped") and all(each.ending == "done" for each in read_records(folder)):
        return None
    failure = diagnose(folder, starter_log)
    with suppress(OSError):  # a full disk
        folder.set_status(state="failed", failure=failure.text(folder))
    return failure
