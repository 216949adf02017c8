"""The errors that reach users as a message and never as a traceback."""

import errno
from pathlib import Path


class Refusal(Exception):
    """What is wrong, followed by indented lines that say why it matters and how to fix it."""

    def __init__(self, problem: str, *details: str) -> None:
        super().__init__("\n  ".join([problem, *filter(None, details)]))
        self.problem = problem
        self.details = details


class RunError(Refusal):
    """A worker stops on purpose, because going on would give a wrong result."""


class StepFailed(RunError):
    """All ranks give up a step or an evaluation alike, with the weights untouched. So the run can still be saved."""


class RunFailed(RunError):
    """The workers ended with a failure. `path` is the run folder."""

    def __init__(self, report: str, path: Path) -> None:
        super().__init__(report)
        self.path = path


def file_refusal(error: OSError) -> Refusal:
    """For a file that the system would not let us read or write."""
    fixes = {
        (
            errno.EACCES,
            errno.EPERM,
            errno.EROFS,
        ): "If it is in a run folder that is not yours to change, copy the folder.",
        (errno.ENOSPC, errno.EDQUOT): "Free some space, or choose a place on another disk.",
    }
    problem = f"{error.filename}: {error.strerror}." if error.filename else first_line(error)
    return Refusal(problem, *(fix for numbers, fix in fixes.items() if error.errno in numbers))


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
