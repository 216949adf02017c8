"""One report for a failed run: the first real error, where it happened, and what to do.

Advice comes only from a known cause's `fix_here`. Its `fix` speaks of other trainers, so where it has no `fix_here`,
the report is the error and its stack.
"""

import re
import shlex
import signal
from dataclasses import dataclass, field
from pathlib import Path

from launcher.failures import device_memory
from launcher.failures.catalogue import classify
from launcher.failures.cause import Cause
from launcher.failures.host import HOST_MEMORY
from launcher.redact import redact
from launcher.run.checkpoints import newest_complete
from launcher.run.folder import RunFolder
from launcher.run.records import Record, read_records

TRIAL = "the trial step"
_LOG_TAIL = 2**16


@dataclass
class Failure:
    """Why a run failed, as `diagnose` works it out. `text` gives the report that the user sees."""

    headline: str
    details: list[str] = field(default_factory=list)
    log: Path | None = None
    cause: str | None = None
    phase: str | None = None

    @property
    def is_pass_out_of_memory(self) -> bool:
        """In mid-run, host RAM is more likely to have gone to another program than to a micro-batch."""
        if self.phase == TRIAL:
            return self.cause in (*device_memory.KINDS, "host-memory")
        return self.phase in ("training", "evaluation") and self.cause in device_memory.KINDS

    def text(self, folder: RunFolder) -> str:
        saved, resume = newest_complete(folder), f"launch resume {shlex.quote(str(folder.path))}"
        lines = [self.headline, *(line for detail in self.details for line in detail.splitlines())]
        lines += [f"Log: {self.log}"] if self.log else []
        lines.append(
            f"Continue from step {saved.step} with: {resume}"
            if saved
            else f"Nothing was saved yet. Start again with: {resume}"
        )
        return redact("\n  ".join(lines))


def tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _LOG_TAIL))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _who(record: Record) -> str:
    return f"rank {record.rank} on {record.host}"


def _when(record: Record) -> str:
    return (
        f"in step {record.step}"
        if record.phase == "training"
        else f"during {record.phase}" + (f" at step {record.step}" if record.step else "")
    )


def _advice(cause: Cause | None) -> list[str]:
    """Empty unless it was written for a run of ours."""
    return [cause.meaning, cause.fix_here] if cause and cause.fix_here else []


def _from_error(folder: RunFolder, record: Record, is_alone: bool = False) -> Failure:
    failure = Failure(
        f"{_who(record)} failed {_when(record)}.", [record.error], folder.log(record.rank), phase=record.phase
    )
    if record.ending == "refused":  # our own words, which give the fix
        return failure
    cause = classify(record.error, record.stack)
    if cause and is_alone and cause.is_consequence:  # there is no other rank that it could follow from
        cause = None
    failure.cause = cause.id if cause else None
    stack = "".join(record.stack.splitlines(keepends=True)[-8:])
    advice = _advice(cause)
    failure.details = [record.error, *advice] if advice else [stack, record.error]
    return failure


def _ending_signal(record: Record, starter_output: str) -> str | None:
    """torchrun is the worker's parent, and so alone in knowing."""
    summary = rf"rank\s*: {record.rank} \(local_rank: \d+\)\s+exitcode\s*: -(\d+) \(pid: {record.pid}\)"
    codes = re.findall(summary, starter_output)
    return next((each.name for each in signal.Signals if codes and each.value == int(codes[0])), None)


def _explains(cause: Cause, signal_name: str | None) -> bool:
    """Whether a line of the rank's log can be why it died of that signal."""
    if signal_name in ("SIGKILL", "SIGTERM"):
        return cause.id == "host-memory"
    is_watchdogs_abort = signal_name == "SIGABRT" and cause.id == "collective-timeout"
    return is_watchdogs_abort or not cause.is_consequence


def _error_and_stack(cause: Cause, output: str) -> list[str]:
    """The last line that shows the cause, and those after it, where faulthandler writes the stack."""
    lines = [line for line in output.splitlines() if line.strip()]
    start = max((index for index, line in enumerate(lines) if cause.regex.search(line)), default=0)
    return [line[:300] for line in lines[start : start + 10]]


def _from_silence(folder: RunFolder, record: Record, others: list[Record], starter_output: str) -> Failure:
    """A rank that left no word of its end was killed, or crashed in native code."""
    step = max((other.step for other in others), default=0) or folder.last_step() + (
        1 if record.phase == "training" else 0
    )
    name, log = _ending_signal(record, starter_output), folder.log(record.rank)
    how = f"was killed by {name}" if name else "died without a word"
    failure = Failure(
        f"{_who(record)} {how} {f'in step {step}' if step else f'during {record.phase}'}.", [], log, phase=record.phase
    )
    last_attempt = tail(log).rpartition("=== ")[2]
    cause = classify(f"{last_attempt}\n{name or ''}")
    if cause and _explains(cause, name):
        failure.cause, failure.details = cause.id, _advice(cause) or _error_and_stack(cause, last_attempt)
    elif name in ("SIGKILL", None):
        certain = "oom-kill" in starter_output.replace("_", "-") or any(
            o.oom_kills for o in others if o.host == record.host
        )
        failure.cause = "host-memory" if certain else None
        failure.details = [
            "The kernel killed it because host RAM ran out. This is not GPU memory."
            if certain
            else (
                "Unless someone killed it, that is the kernel ending a process because host RAM ran out (see `dmesg`)."
            ),
            HOST_MEMORY.fix_here,
        ]
    elif name == "SIGTERM":
        failure.details = ["It was ended from outside: by a kill, a container's stop or the scheduler."]
    else:
        failure.details = ["It crashed in native code. The log ends with the Python stack at that moment."]
    return failure


def _from_hang(folder: RunFolder, records: list[Record]) -> Failure:
    hung = [record for record in records if record.ending == "hung"]
    frozen = [record for record in records if record.ending == "none yet"]
    late = frozen[0] if frozen else min(hung, key=lambda record: (record.progress, record.waiting, record.rank))
    ahead = max(hung, key=lambda record: record.progress)
    if len(records) > 1 and not frozen and all(record.waiting and record.progress == late.progress for record in hung):
        headline = (
            f"every rank waits in a collective {_when(late)}, so they are in different ones, or the network stalls."
        )
    elif len(records) > 1:
        headline = f"{_who(late)} did not arrive {_when(ahead)}, and the others waited for it."
    else:
        headline = f"{_who(late)} is stuck {_when(late)}."
    stack = "".join(late.stack.splitlines(keepends=True)[-12:])
    return Failure(
        headline,
        [
            ahead.error,
            f"The stack of rank {late.rank}:\n{stack}"
            if stack
            else "It is frozen, or holds Python's lock; in that case its log may have its stack.",
            "If it was only slow, resume with a longer hardware.hang_timeout.",
        ],
        folder.log(late.rank),
        "hang",
    )


def diagnose(folder: RunFolder, starter_log: Path | None) -> Failure:
    """`starter_log` holds what torchrun, and Slurm, printed."""
    records, output = read_records(folder), tail(starter_log) if starter_log else ""
    errors = sorted(
        (record for record in records if record.ending in ("error", "refused")), key=lambda record: record.time
    )
    echoes = [record for record in errors if (cause := classify(record.error)) and cause.is_consequence]
    if real := [record for record in errors if record not in echoes]:
        return _from_error(folder, real[0])
    if absent := sorted(folder.attempt.glob("absent-*")):
        return Failure(absent[0].read_text(encoding="utf-8"), cause="rendezvous")
    if any(record.ending == "hung" for record in records):
        return _from_hang(folder, records)
    silent = [record for record in records if record.ending == "none yet"]
    if silent and (len(silent) < len(records) or any(_ending_signal(record, output) for record in silent)):
        # torchrun ends the others with SIGTERM.
        first = min(silent, key=lambda record: {None: 1, "SIGTERM": 2}.get(_ending_signal(record, output), 0))
        return _from_silence(folder, first, [record for record in records if record not in silent], output)
    if echoes:
        return _from_error(folder, echoes[0], is_alone=len(records) == 1)
    if silent:
        return Failure(
            "all of its processes were ended from outside: by a kill, a reboot or the scheduler.", log=starter_log
        )
    if "torchrun.sh: No such file" in output and (
        node := re.search(r"srun: error: (\S+): tasks? .*exit code 127", output)
    ):
        details = ["Put hardware.runs_dir on a file system that all nodes share."]
        return Failure(f"{node[1]} does not see the run folder {folder.path}.", details, starter_log)
    last_lines = [line for line in output.splitlines() if line.strip()][-6:]
    return Failure("the workers did not start.", [*last_lines, *_advice(classify(output))], starter_log)
