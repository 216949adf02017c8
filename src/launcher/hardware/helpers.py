"""The processes that this one has started ahead of need, which must not disturb a measurement of the cores."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

HELPERS: set[psutil.Process] = set()


def _resume(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        process.resume()


@contextmanager
def own_helpers_paused() -> Iterator[None]:
    with ExitStack() as stack:
        for helper in HELPERS:
            with suppress(psutil.Error):
                for process in (helper, *helper.children(recursive=True)):
                    stack.callback(_resume, process)
                    process.suspend()
        yield
