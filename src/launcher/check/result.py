"""One line of the check's report."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from launcher.errors import first_line


class Result(BaseModel):
    """The outcome of one thing that was checked."""

    name: str
    outcome: Literal["passed", "FAILED", "skipped"]
    detail: str
    log: str = ""


class Failed(Exception):
    """What was found, and the output that shows why."""

    def __init__(self, detail: str, log: str = "") -> None:
        super().__init__(detail)
        self.log = log


class Skipped(Exception):
    """Why this machine cannot show it."""


def attempt(name: str, trial: Callable[..., str], *arguments: Any) -> Result:
    """`trial` returns what it measured, or raises. One that raises does not keep the next from running."""
    try:
        return Result(name=name, outcome="passed", detail=trial(*arguments))
    except Exception as error:
        return from_error(name, error)


def from_error(name: str, error: Exception) -> Result:
    if isinstance(error, Skipped):
        return Result(name=name, outcome="skipped", detail=str(error))
    if isinstance(error, Failed):
        return Result(name=name, outcome="FAILED", detail=str(error), log=error.log)
    detail, log = f"{type(error).__name__}: {first_line(error)}", "".join(traceback.format_exception(error))
    return Result(name=name, outcome="FAILED", detail=detail, log=log)


def require(holds: bool, measured: str) -> str:
    if not holds:
        raise Failed(measured)
    return measured


def within(found: Sequence[float], expected: Sequence[float], tolerance: float, what: str) -> str:
    gaps = [abs(one - other) for one, other in zip(found, expected, strict=True)]
    if not all(gap <= tolerance for gap in gaps):  # also if one is NaN
        raise Failed(f"{what} off by more than {tolerance:g}", f"found    {list(found)}\nexpected {list(expected)}")
    return f"{what} within {max(gaps):.1e} (limit {tolerance:g})"
