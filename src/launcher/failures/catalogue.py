"""Every known failure, and the search for one in a process's output.

An entry stands for an error whose own words settle its cause. Any other error is shown as it is, with no guess.
"""

import re

from launcher.failures import builds, device_memory, distributed, endings, host, launchers, models, sharding, training
from launcher.failures.cause import Cause
from launcher.failures.tracebacks import is_code

_AREAS = (device_memory, builds, launchers, sharding, models, training, host, distributed, endings)
# The first that matches counts. Within a role, that is the order of the areas and of their entries.
CAUSES = tuple(sorted((each for area in _AREAS for each in area.CAUSES), key=lambda each: each.role))

_WARNING = re.compile(
    r"Warning\b|\[W\d* |\bWARNING\b(?!:torch)|[Rr]etrying|^warn\("
    r"|NCCL INFO|NCCL WARN .*(ibv_open_device|Unable to open device)"  # its other warnings are its errors
    # Notices that libraries print bare, and go on.
    r"|thrown while requesting|Error while downloading from|Will ignore error|Falling back|Sample \d+ of the"
    r"|was compiled without GPU support|\(ignored\)$"
)
_FATAL = re.compile(r"(death|closing) signal")  # torchrun tells of its end in warnings


def is_warning(line: str) -> bool:
    found = _WARNING.search(line)
    if found is None or _FATAL.search(line):
        return False
    return "Error: " not in line[: found.start()]  # an error's message may quote a warning


def classify_line(line: str, traceback: str = "") -> Cause | None:
    return next(filter(None, (each.seen_in(line, traceback) for each in CAUSES)), None)


def classify(output: str, stack: str = "") -> Cause | None:
    """The known failure in one process's error or last output. `stack` only tells causes apart."""
    lines = [line for line in output.splitlines() if not is_code(line) and not is_warning(line)]
    text = "\n".join(lines)
    return next(filter(None, (each.seen_in(text, stack + output) for each in CAUSES if not each.is_ending)), None)
