"""A log with no error in it, judged by how it ends."""

import re
from pathlib import Path

from launcher.doctor.finding import Finding, Place
from launcher.doctor.learning import LOSS, check_learning
from launcher.failures.tracebacks import frames
from launcher.redact import redact

_FINISHED = re.compile(r"train_runtime['\"]?(:| +=)|Training completed\. Do not|exits successfully|Finished \d+ steps")
_SAYS_DONE = re.compile(
    r"^[^\w\n]*(done|finished)[^\w\n]*$|Training (is )?(completed?|finished|done|(time:?|took) \d)|train_runtime",
    re.IGNORECASE | re.MULTILINE,
)
_TROUBLE = re.compile(
    r"Traceback|Error\b|error:(?!.*cgroup)|exitcode|return code|Killed|CANCELLED|[Ss]ignal|\bfault|egfault"
    r'|Watchdog|core dumped|Bus error|File "[^"]+", line'
)
_INTERRUPTED = re.compile(r"KeyboardInterrupt|\^CTraceback|received SIGINT")
_BAR = re.compile(r"(\d{1,3})%\|[^|\n]*\| *\d+/(\d+)")
_FAILING = re.compile(r'Traceback \(most recent|File "[^"]+", line|srun: error:')
_LAST_PAGE = 2000  # characters
_NEARLY_FULL = 90  # per cent: a bar that is wiped at its end is last drawn a little before


def _bars_are_full(output: str) -> bool:
    last_drawn = {total: int(percent) for percent, total in _BAR.findall(output)}
    return all(percent >= _NEARLY_FULL for percent in last_drawn.values())


def _ends_with(marker: re.Pattern[str], tail: str) -> bool:
    """Whether the marker is there, and neither further steps nor trouble follow it."""
    ends = [found.end() for found in marker.finditer(tail)]
    if not ends:
        return False
    rest = tail[ends[-1] :].partition("\n")[2]
    goes_on = LOSS.search(rest) or not _bars_are_full(rest)
    return not goes_on and not _TROUBLE.search(tail, ends[-1])


def has_finished(tail: str) -> bool:
    """By the trainer's word. A script prints its own "Done" after a failure too."""
    return _ends_with(_FINISHED, tail)


def _seems_finished(tail: str, last_lines: str) -> bool:
    ends_in_a_full_bar = "100%|" in last_lines and bool(LOSS.search(tail)) and _bars_are_full(tail)
    return has_finished(tail) or _ends_with(_SAYS_DONE, tail) or ends_in_a_full_bar


def check_ending(path: Path, tail: str, is_pasted: bool) -> Finding:
    log = Place(str(path))
    lines = [line.strip() for line in tail.splitlines() if line.strip(" \t`")]
    if not lines:
        fix = "If the job has started, look in its other logs, and set PYTHONUNBUFFERED=1."
        return log.warning("ends-in-silence", "It is empty: the job has printed nothing here.", fix)
    last, last_lines = redact(lines[-1])[-200:], "\n".join(lines[-3:])
    if learning := check_learning(path, tail):
        return learning
    if _seems_finished(tail, last_lines):
        fix = "If the job failed, look in its other logs."
        return log.note("no-error-found", "It ran to its end with no error.", fix)
    if _INTERRUPTED.search(tail):
        stack = frames(tail.rpartition("KeyboardInterrupt")[0] or tail)
        where = f" It was in {stack[-1].function} ({stack[-1].place})." if stack else ""
        return log.warning("interrupted", f"It was stopped with Ctrl-C.{where}", "If it hung, start from there.")
    if _FAILING.search(last_lines):
        message = f"It failed, and the log does not hold the cause. Its last line is: {last}"
        return log.error("unknown-cause", message, "Give the whole log, of every rank.")
    if stack := frames(tail[-_LAST_PAGE:]):
        message = f"It has a traceback with no error at its end. The last frame is {stack[-1].place}."
        return log.warning("unknown-cause", message, "Give the whole traceback, with the line after it.")
    if is_pasted:
        message = "No line in it has the form of an error, or of a run's end."
        return log.note("not-worked-out", message, "Add the log.")
    message = (
        "It does not reach a run's end, and no line has the form of an error: the job still runs, hangs, was killed, "
        f"or failed in other words. Its last line is: {last}"
    )
    fix = "If it hangs, `py-spy dump --pid PID` on each rank shows where. If it is gone, ask sacct and dmesg why."
    return log.warning("ends-in-silence", message, fix)
