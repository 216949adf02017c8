"""A job whose nodes start one by one, and may each be evicted and replaced. Every one of them runs this.

They meet at node 0, which plans. Then each runs `torchrun.sh`. When one is evicted, all save and stop, and the others
keep their cards while they wait to meet its successor. Only node 0 decides that the job is over, and all end alike.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from launcher.api import in_job
from launcher.api.display import Display
from launcher.api.planning import plan_to_go_on, write_run
from launcher.api.resuming import checked_spec
from launcher.errors import Refusal, file_refusal
from launcher.files import write_atomically
from launcher.redact import redact
from launcher.run import meeting
from launcher.run.create import write_plan
from launcher.run.folder import RunFolder
from launcher.run.lifetime import NODE, SUPERVISOR, die_with_parent
from launcher.run.meeting import Line, Message
from launcher.run.resume import refuse_to_overwrite
from launcher.run.starting import kill_tree
from launcher.schedulers.base import EVICTED, FAILED, FINISHED, REFUSED, STOPPED, Allocation, Order, PodJob
from launcher.spec.quantities import seconds

_POLL, _TELL_EVERY = 0.2, 60
_FRESH = 90  # seconds, as a network volume may show a change late
_LATE_END = 120  # for the other nodes' workers to end, once node 0's have


class Verdict(NamedTuple):
    """How a pod ends: its exit code, and its last words."""

    code: int
    text: str


class _Evicted(BaseException):
    """While nothing trains, so that there is nothing to save."""


class _Node:
    """What node 0 and the others both do."""

    def __init__(self, job: PodJob, order: Order, display: Display) -> None:
        self.job, self.order, self.display = job, order, display
        self.is_evicted = self.may_leave = False
        self.verdict_file = order.place / f"ended-{job.id}.json"
        order.place.mkdir(parents=True, exist_ok=True)
        signal.signal(signal.SIGTERM, self._on_eviction)

    def _on_eviction(self, *_: object) -> None:
        self.is_evicted = True
        if self.may_leave:
            raise _Evicted

    @contextmanager
    def free_to_leave(self) -> Iterator[None]:
        self.may_leave = True
        try:
            if self.is_evicted:
                raise _Evicted
            yield
        finally:
            self.may_leave = False

    def waiting_file(self, node: int) -> Path:
        return self.order.place / f"waiting-{node}"

    def earlier_verdict(self) -> Verdict | None:
        """For a pod that comes after the others have ended."""
        return Verdict(*json.loads(self.verdict_file.read_bytes())) if self.verdict_file.exists() else None

    def train(self, attempt: Message, has_lost_peer: Callable[[], bool]) -> None:
        folder, own = RunFolder(Path(attempt["run"])), {SUPERVISOR: str(os.getpid()), NODE: str(self.job.node)}
        with (folder.logs / "torchrun.log").open("ab") as log:
            command = ["bash", str(folder.path / "torchrun.sh"), attempt["head"], str(attempt["port"])]
            process = subprocess.Popen(command, env=os.environ | own, stderr=log, preexec_fn=die_with_parent)
        while process.poll() is None:
            time.sleep(_POLL)
            if self.job.is_asked_to_stop():
                folder.request_stop()
            elif self.is_evicted:
                folder.stop_file.touch()
            if has_lost_peer():
                kill_tree(process)


class _Follower(_Node):
    def run(self) -> Verdict:
        while True:
            with self.free_to_leave():
                while (line := meeting.call(self.job.head_name)) is None:
                    if verdict := self.earlier_verdict():
                        return verdict
                    self.waiting_file(self.job.node).touch()
                    time.sleep(1)
            with closing(line):
                if verdict := self._follow(line):
                    return verdict

    def _follow(self, line: Line) -> Verdict | None:
        line.send({"job": self.job.id, "node": self.job.node, "survey": self.job.survey()})
        while True:
            with self.free_to_leave():
                told = line.receive()
                if not told:
                    time.sleep(1)  # it may be the head of another job, which turned this one away
            if "run" not in told:
                return Verdict(*told["verdict"]) if told else None
            self.train(told, lambda: line.is_lost)
            line.send({"evicted": self.is_evicted})


class _Head(_Node):
    lines: dict[int, Line]

    def run(self) -> Verdict:
        if verdict := self.earlier_verdict():
            return verdict
        with meeting.listen() as server:
            while verdict is None:
                with ExitStack() as self.connections:
                    self.lines = {}
                    try:
                        verdict = self._attempts(server)
                    except (Refusal, OSError) as error:
                        verdict = _refused(error)
                    if verdict:
                        with suppress(OSError):
                            write_atomically(self.verdict_file, json.dumps(verdict))
                        self._tell({"verdict": verdict})
        return verdict

    def _tell(self, message: Message) -> None:
        for line in self.lines.values():
            line.send(message)

    def _is_waiting(self, node: int) -> bool:
        file = self.waiting_file(node)
        return file.exists() and time.time() - file.stat().st_mtime < _FRESH

    def _meet(self, server: socket.socket) -> str:
        """Returns each node's survey. A pod may take any time to be scheduled, but one that runs must get through."""
        surveys, patience = {0: self.job.survey()}, seconds(self.order.spec.hardware.start_timeout)
        told_at = blameless_at = time.monotonic()
        while missing := [
            node for node in range(1, self.job.nodes) if node not in self.lines or self.lines[node].is_lost
        ]:
            if line := meeting.answer(server, 1):
                self.connections.callback(line.close)
                if (hello := line.receive(5)).get("job") == self.job.id:
                    self.lines[hello["node"]], surveys[hello["node"]] = line, hello["survey"]
                else:
                    line.close()
            now, pods = time.monotonic(), ", ".join(map(str, missing))
            blameless_at = blameless_at if all(map(self._is_waiting, missing)) else now
            if now - blameless_at > patience + _FRESH:
                raise Refusal(
                    f"pod {pods} runs, and cannot reach {self.job.head_name} on port {meeting.PORT}.",
                    "Check the cluster's DNS, and that no network policy keeps the job's pods from each other.",
                )
            if now - told_at > _TELL_EVERY:
                told_at = now
                self.display.say(f"Waiting for pod {pods}. `launch status` says why.")
        return "\n".join(surveys[node] for node in range(self.job.nodes))

    def _attempts(self, server: socket.socket) -> Verdict | None:
        """With one set of pods. None if that has to be made whole again."""
        with self.free_to_leave():
            allocation = self.job.allocation(self._meet(server), self.order.spec.hardware)
        then: str | None = "stage"
        while then in ("stage", "again"):
            if then == "stage":
                with self.free_to_leave():
                    folder = self._plan(allocation)
            (folder.logs / "torchrun.log").write_bytes(b"")
            attempt = {"run": str(folder.path), "head": allocation.head_address, "port": allocation.port}
            self._tell(attempt)
            self.train(attempt, lambda: any(line.is_lost for line in self.lines.values()))
            deadline, ends = time.monotonic() + _LATE_END, list[Message]()
            while len(ends) < len(self.lines) and all(ends):
                ends.append(list(self.lines.values())[len(ends)].receive(max(0, deadline - time.monotonic())))
            evicted = self.is_evicted or any(end.get("evicted") for end in ends)
            if not all(ends) and folder.status().state != "finished":
                self.display.say("A pod was lost. The run will go on from its last checkpoint.")
                return None
            then = in_job.end(self.job, folder, evicted, self.display)
            if then == "requeue" or (evicted and then is None):
                return None
        if then is None:
            return Verdict(FAILED, folder.status().failure or "")
        if (folder := folder.current_stage()).status().state == "finished":
            return Verdict(FINISHED, f"The result is in {folder.model}")
        return Verdict(STOPPED, f"Stopped as asked, after step {folder.last_step()}.")

    def _plan(self, allocation: Allocation) -> RunFolder:
        order, job, display = self.order, self.job, self.display
        root = RunFolder(Path(order.spec.output_dir or ""))
        job.unpack(order)
        os.chdir(order.working_dir)
        sys.path.insert(0, str(order.working_dir))
        if not RunFolder(root.path / next(iter(order.stages), "")).plan_file.exists():
            shutil.rmtree(root.path, ignore_errors=True)  # of a pod that was evicted while it wrote the plan
            return in_job.plan_attempt(job, root, order.spec, order.stages, False, allocation, display)
        folder = RunFolder.existing(str(root.path))
        if folder.status().job != job.id:
            self._take_changes(folder, allocation)
        return in_job.plan_attempt(job, folder, order.spec, {}, True, allocation, display)

    def _take_changes(self, folder: RunFolder, allocation: Allocation) -> None:
        """Those of `launch resume`, which could not see the checkpoints to check them."""
        order, old = self.order, folder.plan()
        hardware = {"hardware": order.spec.hardware.model_dump()}
        asked = old.spec.replace({key: order.spec.get(key) for key in order.resumed_with} | hardware)
        spec, notes = checked_spec(folder, old, asked, order.allows_changes)
        refuse_to_overwrite(folder)
        with folder.claim("launcher", "workers"):
            plan, more = plan_to_go_on(folder, old, spec, allocation.inventory, order.allows_changes, self.display)
            write_run(folder, plan)
            for later in folder.later_stages():
                write_plan(later, later.plan().model_copy(update={"spec": later.plan().spec.replace(hardware)}))
            folder.set_status(state="stopped", job=self.job.id, idle_restarts=0, began_at_step=-1)
        for note in notes + more:
            self.display.warn(note)
            folder.record_event("note", note)


def _refused(error: Refusal | OSError) -> Verdict:
    return Verdict(REFUSED, str(error if isinstance(error, Refusal) else file_refusal(error)))


def run_pod(job: PodJob, display: Display) -> int:
    """Returns the exit code."""
    try:
        verdict = (_Follower if job.node else _Head)(job, job.order(), display).run()
    except (Refusal, OSError) as error:
        verdict = _refused(error)
    except _Evicted:
        verdict = Verdict(
            EVICTED, "This pod was evicted. The one that takes its place goes on from the last checkpoint."
        )
    job.leave_word(redact(verdict.text))
    if verdict.code != FAILED or job.node:  # node 0 has shown a failure already
        display.say(redact(f"Cannot launch: {verdict.text}" if verdict.code == REFUSED else verdict.text))
    return verdict.code
