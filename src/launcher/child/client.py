"""Calling an object in another process, which can then hang or crash without taking this one along."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from launcher.units import duration

_SERVER = Path(__file__).with_name("server.py")
_RUN_FILE = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"  # without its folder on the path
_LOOK_EVERY = 0.5


class ChildFailed(Exception):
    """What the child was `doing`, and what happened to it. `error` is the type and text of anything that it raised."""

    def __init__(self, doing: str, happened: str, error: tuple[str, str] | None = None) -> None:
        super().__init__(f"{doing} {happened}")
        self.doing, self.happened, self.error = doing, happened, error


class Child:
    """The class `name` of `file`, made in a new process that ends with this one. Arguments and results are pickled.

    The class is given two functions. With the first it says what it is doing, which starts the time limit anew. The
    second iterates over the `items` of a call, which are made only as it asks for them.
    """

    def __init__(
        self, file: Path, name: str, python: str = sys.executable, environment: Mapping[str, str] | None = None
    ) -> None:
        self.connection, theirs = Pipe()
        self.process = subprocess.Popen(
            [python, "-u", "-c", _RUN_FILE, _SERVER, str(theirs.fileno()), file, name],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=2,  # what it prints must not get into a command's JSON
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        self.doing = "it"

    def call(
        self,
        method: str,
        *arguments: Any,
        seconds: float,
        heartbeat: Callable[[], None],
        items: Iterator[Any] | None = None,
    ) -> Any:
        try:
            self.connection.send((method, arguments))
            while True:
                kind, value = self._next_message(seconds, heartbeat)
                if kind == "done":
                    return value
                if kind == "failed":
                    name, text, stack = value
                    raise ChildFailed(self.doing, f"raised {name}: {text}", (name, text)) from RuntimeError(stack)
                if kind == "next":
                    self.connection.send(next(items or iter(()), None))
                else:
                    self.doing = value
        except (EOFError, ConnectionError):
            self.close()
            raise ChildFailed(self.doing, f"ended its process, with code {self.process.returncode}") from None

    def _next_message(self, seconds: float, heartbeat: Callable[[], None]) -> tuple[str, Any]:
        waited = 0.0  # counted in looks, so that the time for which a job is suspended does not count
        while not self.connection.poll(_LOOK_EVERY):
            heartbeat()
            waited += _LOOK_EVERY
            if waited >= seconds:
                self.close()
                raise ChildFailed(self.doing, f"gave no answer in {duration(seconds)}")
        heartbeat()
        message: tuple[str, Any] = self.connection.recv()
        return message

    def close(self) -> None:
        """Ends it, with any processes that it has started."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.connection.close()
