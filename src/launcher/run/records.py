"""What each rank leaves behind about its own end, from which the one real cause is worked out."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from launcher.redact import redact
from launcher.run.folder import RunFolder

_RESERVED = 2**15


class Record(BaseModel):
    """One rank's, in the current attempt."""

    rank: int
    host: str
    pid: int
    ending: Literal["none yet", "done", "error", "refused", "hung", "bystander"] = "none yet"
    time: float = 0.0
    step: int = 0
    phase: str = "starting"
    allowed: float | None = None
    """Seconds that the phase may go without progress; None is for ever."""
    progress: int = 0
    """How many heartbeats it has passed. Ranks in lockstep pass the same ones."""
    waiting: bool = False
    """Whether it was inside a collective."""
    error: str = ""
    stack: str = ""
    oom_kills: int = 0
    """The kernel's count when this rank started; in a bystander's last record, how far it has risen since."""


def _path(folder: RunFolder, rank: int) -> Path:
    return folder.attempt / f"rank-{rank}.json"


def write_record(folder: RunFolder, record: Record) -> None:
    """In place, over space that was reserved at the start, so that a full disk can still be reported."""
    trimmed = record.model_copy(update={"error": redact(record.error)[:4000], "stack": redact(record.stack)[-6000:]})
    path = _path(folder, record.rank)
    with suppress(OSError), path.open("r+b" if path.exists() else "wb") as file:
        file.write(trimmed.model_dump_json().encode().ljust(_RESERVED))
    if record.ending in ("error", "refused", "hung"):
        with suppress(OSError):
            alarm_path(folder, record.ending == "hung").touch()


def heartbeat(folder: RunFolder, rank: int) -> None:
    with suppress(OSError):
        os.utime(_path(folder, rank))


def last_heartbeat(folder: RunFolder, rank: int) -> int:
    return _path(folder, rank).stat().st_mtime_ns


def alarm_path(folder: RunFolder, hang: bool) -> Path:
    return folder.attempt / ("hang" if hang else "failure")


def read_record(folder: RunFolder, rank: int) -> Record | None:
    try:
        return Record.model_validate_json(_path(folder, rank).read_bytes())
    except (OSError, ValidationError):
        return None


def read_records(folder: RunFolder) -> list[Record]:
    ranks = sorted(int(path.stem.removeprefix("rank-")) for path in folder.attempt.glob("rank-*.json"))
    return [record for rank in ranks if (record := read_record(folder, rank))]
