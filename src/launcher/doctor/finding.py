"""What the doctor reports, and a value that knows where it was set."""

from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """One thing that the doctor reports. Its fields, in this order, are the keys of `--json`."""

    id: str
    severity: Severity
    file: str | None
    line: int | None
    message: str
    fix: str


@dataclass(frozen=True)
class Place:
    """What a finding points to: a line, a whole file, or with neither, this machine."""

    file: str | None = None
    line: int | None = None

    def finding(self, name: str, severity: Severity, message: str, fix: str) -> Finding:
        return Finding(name, severity, self.file, self.line, message, fix)

    def error(self, name: str, message: str, fix: str) -> Finding:
        return self.finding(name, "error", message, fix)

    def warning(self, name: str, message: str, fix: str) -> Finding:
        return self.finding(name, "warning", message, fix)

    def note(self, name: str, message: str, fix: str = "") -> Finding:
        return self.finding(name, "note", message, fix)


@dataclass(frozen=True)
class Setting(Place):
    """A value from a file or a command line, and where it was set."""

    file: str = ""
    line: int = 1
    value: Any = None

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


Settings = dict[str, Setting]


def text(settings: Settings, key: str, default: str = "") -> str:
    found = settings.get(key)
    return default if found is None or found.value in (None, "", "null") else str(found.value)


def number(settings: Settings, key: str) -> int | None:
    """None where it is absent, `auto`, or known only at run time."""
    try:
        value = float(text(settings, key))
    except ValueError:
        return None
    return int(value) if abs(value) < 10**15 and value.is_integer() else None


def is_on(settings: Settings, key: str) -> bool:
    return text(settings, key).lower() in ("true", "yes", "1")
