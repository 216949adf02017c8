"""A known failure: how it looks, what it means, and what to do."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property


class Role(IntEnum):
    """What a line says about why a run ended, the most first."""

    CAUSE = auto()
    """It names the reason."""
    SYMPTOM = auto()
    """The process's own failure, whose reason is usually in another line."""
    CONSEQUENCE = auto()
    """Usually the echo of another rank's failure."""
    SIGNAL = auto()
    """Only the signal that ended the process, which still points to a reason."""
    EXIT = auto()
    """Only that the process ended."""


@dataclass(frozen=True)
class Cause:
    """An entry of the catalogue. Each alternative of its pattern needs a log in `tests/fixtures/failures.yaml`."""

    id: str
    pattern: str
    """Of one line. Logs are searched with RE2, so it has no look-around."""
    meaning: str
    fix: str
    """For someone else's set-up, in the terms of their trainer. Only `launch doctor` shows it."""
    fix_here: str = ""
    """For a run of ours, whose report shows the meaning only with this. So the meaning must then suit both."""
    role: Role = Role.CAUSE
    in_warning: bool = False
    """Whether it counts in a warning too, although healthy runs may print that."""
    refine: "Callable[[Cause, str, str], Cause] | None" = None
    """From this entry, the error and its traceback, a more exact cause."""

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern, re.MULTILINE)

    @property
    def is_consequence(self) -> bool:
        return self.role in (Role.CONSEQUENCE, Role.EXIT)

    @property
    def is_ending(self) -> bool:
        """Whether it only tells how the process ended."""
        return self.role in (Role.SIGNAL, Role.EXIT)

    def seen_in(self, error: str, traceback: str) -> "Cause | None":
        if not self.regex.search(error):
            return None
        return self.refine(self, error, traceback) if self.refine else self
