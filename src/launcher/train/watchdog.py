"""A thread in each rank that notices a hang or a dead peer, leaves a record, and ends the process."""

import faulthandler
import math
import os
import re
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

import psutil

from launcher.hardware.host import oom_kills
from launcher.plan.schema import Plan
from launcher.run.folder import RunFolder
from launcher.run.liveness import SHOW_STACK, Stopwatch, ask_for_stack, is_suspended
from launcher.run.records import Record, alarm_path, heartbeat, read_record, write_record
from launcher.spec.quantities import seconds
from launcher.units import duration

SLOW_PHASES = 6  # loading and saving get this many timeouts
_LOOK_EVERY = 0.5
_COLLECTIVE = re.compile(r"torch/distributed/|torch/nn/parallel/|torch/autograd/graph|deepspeed/|launcher/train/group")


class Watchdog:
    """The worker calls `enter` for each phase and `heartbeat` as it gets on. Too long a silence is a hang."""

    def __init__(self, folder: RunFolder, plan: Plan, rank: int) -> None:
        self.folder = folder
        self.timeout = seconds(plan.spec.hardware.hang_timeout)
        self.record = Record(rank=rank, host=socket.gethostname(), pid=os.getpid(), oom_kills=oom_kills())
        self.stop_requested = threading.Event()
        self.neighbours: dict[int, int] = {}
        """The process id of each other rank on this host."""
        self._idle = Stopwatch()
        self._suspension_seen = 0
        self._ending = threading.Lock()
        self._thread: threading.Thread | None = None
        # On request, and not by faulthandler's timer: that goes off after a suspension, and can crash running threads.
        faulthandler.register(SHOW_STACK, file=sys.__stderr__ or 2, all_threads=False)

    def record_start(self) -> None:
        write_record(self.folder, self.record)
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
            self._thread.start()

    def record_end(self, ending: Any, error: str = "", stack: str = "") -> bool:
        """Only the first ending counts."""
        with self._ending:
            if self.record.ending != "none yet":
                return False
            innermost = stack.strip().splitlines()[-3:]
            changes = {"ending": ending, "error": error, "stack": stack, "time": time.time()}
            changes |= {
                "waiting": bool(_COLLECTIVE.search("".join(innermost))),
                "oom_kills": oom_kills() - self.record.oom_kills,
            }
            self.record = self.record.model_copy(update=changes)
            write_record(self.folder, self.record)
            return True

    def enter(self, phase: str, step: int | None = None, patience: float | None = 1) -> None:
        """`patience` is how many timeouts the phase may take between heartbeats; None is for ever."""
        changed = phase != self.record.phase
        self.record.phase, self.record.step = phase, self.record.step if step is None else step
        self.record.allowed = patience and patience * self.timeout
        if changed and self._thread:
            with self._ending:
                write_record(self.folder, self.record)
        self.heartbeat()

    def heartbeat(self) -> None:
        self.record.progress += 1
        self._idle.restart()

    def _neighbour_died(self) -> bool:
        for rank, pid in self.neighbours.items():
            try:
                gone = psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                gone = True
            if gone and (record := read_record(self.folder, rank)) and record.ending != "done":
                return True
        return False

    def _peer_is_suspended(self) -> bool:
        """Only its neighbours can see that. They tell the other nodes by touching a file."""
        marker = self.folder.attempt / "suspended"
        with suppress(OSError):
            if any(map(is_suspended, self.neighbours.values())):
                marker.touch()
            before, self._suspension_seen = self._suspension_seen, marker.stat().st_mtime_ns
            return before != self._suspension_seen
        return False

    def _watch(self) -> None:
        while self.record.ending == "none yet":
            time.sleep(_LOOK_EVERY)
            heartbeat(self.folder, self.record.rank)
            if self._peer_is_suspended():
                self._idle.restart()
            idle = self._idle.read()
            if idle > (self.record.allowed or math.inf) or alarm_path(self.folder, hang=True).exists():
                frame = sys._current_frames()[threading.main_thread().ident or 0]
                ended = self.record_end(
                    "hung", f"No progress for {duration(idle)}.", "".join(traceback.format_stack(frame))
                )
                time.sleep(4 * _LOOK_EVERY)  # so that the others record where they stood, and not this rank's exit
                for rank, pid in self.neighbours.items():
                    if (record := read_record(self.folder, rank)) and record.ending == "none yet":
                        ask_for_stack(pid)
            elif alarm_path(self.folder, hang=False).exists() or self._neighbour_died():
                time.sleep(_LOOK_EVERY)  # this rank may be about to raise the same error itself
                ended = self.record_end("bystander")
                alarm_path(self.folder, hang=False).touch()
            else:
                continue
            if ended:
                os._exit(1)
