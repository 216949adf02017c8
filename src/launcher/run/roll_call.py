"""`python -m launcher.run.roll_call RUN HEAD PORT`: each node checks in before torchrun starts, and gets its number.

torchrun would wait for a missing node without saying which, and knows nothing of the run folder.
"""

import os
import socket
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from launcher.errors import Refusal, first_line
from launcher.plan.schema import Plan
from launcher.run.folder import RunFolder
from launcher.run.lifetime import NODE
from launcher.spec.quantities import seconds
from launcher.terminal import printable
from launcher.units import duration

_FILE_DELAY = 60  # NFS may hide a new file from other clients for this long
_LATE_ANSWER = 3  # so that a node which cannot reach the head says so first


def _until(condition: Callable[[], bool], deadline: float) -> bool:
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _listen(head: str, port: int) -> socket.socket | None:
    """The head is the node that owns that address."""
    try:
        return socket.create_server((head, port), family=socket.getaddrinfo(head, port)[0][0])
    except OSError:
        return None


def _reaches(head: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((head, port), timeout=2):
        return True
    return False


class RollCall:
    """One node's side of it. `answer` returns once all have checked in."""

    def __init__(self, folder: RunFolder, plan: Plan, head: str, port: int) -> None:
        self.folder, self.plan, self.head, self.port = folder, plan, head, port
        self.host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self.patience = seconds(plan.spec.hardware.start_timeout)
        self.deadline = time.monotonic() + self.patience
        # In a job the plan already says which node is which.
        known = os.environ.get(NODE) or os.environ.get("SLURM_NODEID")
        self.number = int(known) if plan.hosts and known else None

    def answer(self) -> int:
        server = None if self.number else _listen(self.head, self.port)
        if server is None and self.number == 0:
            raise Refusal(f"{self.host} is the head node, and cannot listen on {self.head}, port {self.port}.")
        return self._call(server) if server else self._check_in()

    def _call(self, server: socket.socket) -> int:
        from torch.distributed import TCPStore

        store = TCPStore(
            self.head,
            self.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=server.detach(),
            use_libuv=False,
        )
        self.folder.control.mkdir(exist_ok=True)
        token = self.folder.control / f"roll-call-{uuid.uuid4().hex}"
        token.touch()
        store.set("token", token.name)
        others = [f"node-{number}" for number in range(1, self.plan.nodes)]
        try:
            _until(lambda: store.check(others), self.deadline + _LATE_ANSWER)
            answers = [store.get(key).decode().split(" ", 1) for key in others if store.check([key])]
            verdict = self._verdict(
                [self.host, *(host for _, host in answers)], [host for sees, host in answers if sees == "no"]
            )
            store.set("verdict", verdict)
            _until(lambda: store.add("told", 0) >= len(answers), time.monotonic() + 10)
        finally:
            token.unlink()
        if verdict:
            raise Refusal(verdict)
        return 0

    def _verdict(self, present: list[str], blind: list[str]) -> str:
        if blind:
            return (
                f"{', '.join(blind)} cannot see a file that {self.host} wrote in {self.folder.path}, "
                "so the folder is not shared.\n"
                "  Every rank writes its part of a checkpoint there. Put hardware.runs_dir on a shared file system."
            )
        if len(present) == self.plan.nodes:
            return ""
        missing = (
            ", ".join(host for host in self.plan.hosts if host not in present)
            or f"{self.plan.nodes - len(present)} of {self.plan.nodes} nodes"
        )
        return (
            f"{missing} did not check in within {duration(self.patience)}; these did: {', '.join(present)}.\n"
            f"  Each node must run torchrun.sh and reach {self.head}, ports {self.port - 1} and {self.port}. "
            "See hardware.start_timeout."
        )

    def _check_in(self) -> int:
        if not _until(lambda: _reaches(self.head, self.port), self.deadline):
            raise Refusal(
                f"{self.host} could not reach the head node at {self.head}, port {self.port}, "
                f"within {duration(self.patience)}.",
                "Check that torchrun.sh runs there, the address, any firewall, and hardware.network_interface.",
            )
        from torch.distributed import TCPStore

        store = TCPStore(self.head, self.port, timeout=timedelta(seconds=2 * self.patience + 30), use_libuv=False)
        number = self.number or store.add("arrived", 1)
        if number >= self.plan.nodes:
            raise Refusal(f"{self.host} is one node too many: the plan has {self.plan.nodes}.")
        token = self.folder.control / store.get("token").decode()
        sees = _until(token.exists, time.monotonic() + min(_FILE_DELAY, self.patience / 2))
        store.set(f"node-{number}", f"{'yes' if sees else 'no'} {self.host}")
        verdict = store.get("verdict").decode()
        with suppress(RuntimeError):  # the head leaves as soon as this count is full
            store.add("told", 1)
        if verdict:
            raise Refusal(verdict)
        return number


def main(run: str, head: str, port: str) -> int:
    folder = RunFolder(Path(run))
    try:
        print(RollCall(folder, folder.plan(), head, int(port) + 1).answer())
    except (Refusal, RuntimeError) as error:
        told = (
            str(error)
            if isinstance(error, Refusal)
            else f"{socket.gethostname()} lost the head node: {first_line(error)}"
        )
        print(printable(f"Cannot start: {told}"), file=sys.stderr)
        with suppress(OSError):
            (folder.attempt / f"absent-{time.time_ns()}").write_text(told, encoding="utf-8")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
