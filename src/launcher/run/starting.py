"""Starting torchrun: from a run's own `torchrun.sh`, or ahead of it, so that workers import during planning."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import psutil

from launcher.hardware.helpers import HELPERS
from launcher.hardware.inventory import Inventory
from launcher.plan.environment import LAUNCHER_VARIABLES, worker_environment, worker_threads
from launcher.render.scripts import Workers, torchrun_script
from launcher.run.create import this_installation
from launcher.run.folder import RunFolder
from launcher.run.lifetime import PATH_BYTES, STANDBY, SUPERVISOR, WATCHED, die_with_parent
from launcher.spec.schema import Spec

Process = subprocess.Popen[bytes]


def start_script(arguments: list[str], output: IO[bytes], stdin: int = subprocess.DEVNULL) -> Process:
    environment = {name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLES.fullmatch(name)}
    return subprocess.Popen(
        ["bash", *arguments],
        env=environment | {SUPERVISOR: str(os.getpid()), WATCHED: "1"},
        stdin=stdin,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # Ctrl-C is for this process alone
        preexec_fn=die_with_parent,
    )


def kill_tree(process: Process) -> None:
    with suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True)
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        process.kill()
        psutil.wait_procs(children, timeout=5)
    process.wait()


class Standby:
    """Workers that are started as `torchrun.sh` would start them, and then wait to be told their run."""

    def __init__(self, workers: Workers, log: IO[bytes]) -> None:
        self.workers, self.log, installation = workers, log, this_installation()
        script = torchrun_script(workers, None, installation.python, installation.torchrun_can_delay_shutdown)
        self.process = start_script(["-c", script, "torchrun.sh", STANDBY], log, subprocess.PIPE)

    def hand_over(self, folder: RunFolder) -> Process | None:
        """None if they are not those that the plan needs, as when it uses fewer cards, or have had their run."""
        assert self.process.stdin
        if self.process.poll() is None and Workers.of(folder.plan()) == self.workers:
            with suppress(BrokenPipeError), self.process.stdin as pipe:
                pipe.write(os.fsencode(folder.path.resolve()).ljust(PATH_BYTES, b"\0") * self.workers.ranks_per_node[0])
            return self.process
        self.end()
        return None

    def output(self) -> bytes:
        self.log.seek(0)
        return self.log.read()

    def end(self) -> None:
        assert self.process.stdin
        if self.process.poll() is None:
            kill_tree(self.process)
        self.process.stdin.close()


@contextmanager
def standing_by(spec: Spec, inventory: Inventory) -> Iterator[Standby]:
    hardware, threads, environment = spec.hardware, worker_threads(spec, inventory), worker_environment(spec, inventory)
    workers = Workers((inventory.world_size,), threads, environment, hardware.start_timeout, hardware.hang_timeout)
    with tempfile.TemporaryFile() as log:
        standby = Standby(workers, log)
        HELPERS.add(helper := psutil.Process(standby.process.pid))
        try:
            yield standby
        finally:
            HELPERS.remove(helper)
            standby.end()
