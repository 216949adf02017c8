"""Makes one object, and answers its parent's calls on it. It may run in another environment, so it imports only Python.

Its arguments are a socket's descriptor, the file that defines the class, and the class's name.
"""

import ctypes
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1


def serve(descriptor: str, file: str, name: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A scheduler may signal every process of a job. The parent is then to finish its step, with this one's help.
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(each, lambda *_: None)
    parent, served = Connection(int(descriptor)), None

    def items() -> Iterator[Any]:
        while True:
            parent.send(("next", None))
            if (item := parent.recv()) is None:
                return
            yield item

    while True:
        try:
            method, arguments = parent.recv()
        except EOFError:
            os._exit(0)
        try:
            if served is None:
                served = runpy.run_path(file)[name](lambda doing: parent.send(("doing", doing)), items)
            parent.send(("done", getattr(served, method)(*arguments)))
        except BaseException as error:  # the parent reports it, and ends this process
            parent.send(("failed", (type(error).__name__, str(error), traceback.format_exc())))


if __name__ == "__main__":
    serve(*sys.argv[2:])
