"""The first real cause in a log of many ranks.

One failure sets off many others, so each telling line is ranked by how much it says, and the first of the best rank
is reported. An error that the catalogue lacks is quoted, with no guess at its cause.
"""

import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from functools import cached_property
from pathlib import Path

from launcher.doctor.endings import check_ending, has_finished
from launcher.doctor.finding import Finding, Place
from launcher.doctor.learning import LOSS, check_learning
from launcher.doctor.log_lines import ERROR, MOST_READ, Hit, Scan, tail
from launcher.errors import first_line
from launcher.failures.catalogue import is_warning
from launcher.failures.cause import Role
from launcher.redact import redact

_AFTERMATH = re.compile(r"SIGTERM|signal: 15|Connection (closed|reset)|Broken pipe")
# Slurm's tidying up, and DeepSpeed's probe for libaio.
_HOUSEKEEPING = re.compile(r"slurmstepd\S*: error:.*(cgroup|container_[gp]_)|collect2: error")
# What fails for lack of a working GPU. Only a warning before it says why there is none.
_NO_GPU = ("no-gpu-visible", "card-lacks-feature")
# What the other ranks say once one has died of an error of its own.
_LEFT_BEHIND = ("rendezvous", "collective-mismatch")
_STEPS_SURVIVED = 5  # logged after an error, they show that it did not end the run
_ANNOUNCEMENT = 8  # lines of one error's message
_QUOTED = 300


class Evidence(IntEnum):
    """How much a line says about the cause, the most first."""

    KNOWN_CAUSE = auto()
    RAISED_ERROR = auto()
    """An unknown error with a traceback."""
    SIGNAL = auto()
    ECHO = auto()
    """A symptom, or a consequence of another rank's failure."""
    ANY_ERROR = auto()
    """An unknown error with no traceback."""
    EXIT_CODE = auto()
    REMARK = auto()
    """A warning, or an error that ends nothing."""


_BY_ROLE = {
    Role.CAUSE: Evidence.KNOWN_CAUSE,
    Role.SYMPTOM: Evidence.ECHO,
    Role.CONSEQUENCE: Evidence.ECHO,
    Role.SIGNAL: Evidence.SIGNAL,
    Role.EXIT: Evidence.EXIT_CODE,
}


def _evidence(hit: Hit) -> Evidence:
    cause = hit.cause
    # A failed build of DeepSpeed's Adam may show only in its destructor.
    if hit.is_ignored and not (cause and cause.role == Role.SYMPTOM):
        return Evidence.REMARK
    if cause:
        return Evidence.REMARK if is_warning(hit.text) else _BY_ROLE[cause.role]
    if hit.is_in_side_thread or _HOUSEKEEPING.search(hit.text):
        return Evidence.REMARK
    return Evidence.RAISED_ERROR if hit.frames else Evidence.ANY_ERROR


def _id(hit: Hit | None) -> str | None:
    return hit.cause.id if hit and hit.cause else None


@dataclass
class Reading:
    """One log's first line of each kind."""

    path: Path
    tail: str
    first: dict[Evidence, Hit] = field(default_factory=dict)
    later: Hit | None = None
    """The last known cause that is not the first one again, as in a file that several attempts wrote to."""
    thinned_from: int | None = None
    last_survived: Hit | None = None
    """The last traceback that steps follow. They may be other ranks', or flushed at the exit."""

    @property
    def evidence(self) -> Evidence:
        return min(self.first, default=Evidence.REMARK)

    @cached_property
    def has_finished(self) -> bool:
        return has_finished(self.tail)

    @cached_property
    def _ends_in_steps(self) -> bool:
        return len(LOSS.findall(self.tail)) >= _STEPS_SURVIVED

    def _is_survived(self, hit: Hit) -> bool:
        if self._ends_in_steps and hit.text not in self.tail:
            return True
        # The steps just after a cancellation were only flushed.
        return "CANCELLED AT" not in hit.text and len(LOSS.findall(hit.after)) >= _STEPS_SURVIVED

    def add(self, hit: Hit) -> None:
        evidence = _evidence(hit)
        if self._is_survived(hit):
            if hit.frames and evidence <= Evidence.RAISED_ERROR:
                self.last_survived = hit
            evidence = Evidence.REMARK
        known = self.first.get(Evidence.KNOWN_CAUSE)
        if known:
            if evidence == Evidence.KNOWN_CAUSE and _id(hit) != _id(known) and not hit.is_chained:
                self.later = hit
            return
        if self._follows_from_earlier(hit, evidence):
            return
        self._drop_what_it_explains(hit, evidence)
        remark = self.first.get(Evidence.REMARK)
        if remark and remark.cause and remark.cause.in_warning and _id(hit) in _NO_GPU:
            hit = self.first.pop(Evidence.REMARK)
        self.first.setdefault(evidence, hit)

    def _follows_from_earlier(self, hit: Hit, evidence: Evidence) -> bool:
        raised, echo = self.first.get(Evidence.RAISED_ERROR), self.first.get(Evidence.ECHO)
        if raised and hit.rank != raised.rank and _id(hit) in _LEFT_BEHIND:
            return True
        # Such as the error that torch raises after NCCL's own account of it.
        return evidence == Evidence.RAISED_ERROR and echo is not None and _id(echo) != "peer-gone"

    def _drop_what_it_explains(self, hit: Hit, evidence: Evidence) -> None:
        raised, echo = self.first.get(Evidence.RAISED_ERROR), self.first.get(Evidence.ECHO)
        if evidence == Evidence.ECHO and _id(echo) == "nccl-error" and _id(hit) != "peer-gone":
            del self.first[Evidence.ECHO]  # NCCL's own account comes second
        if evidence == Evidence.KNOWN_CAUSE and raised:
            was_handled = hit.is_chained and hit.rank == raised.rank
            is_same_message = hit.line - raised.line <= _ANNOUNCEMENT
            if was_handled or is_same_message:
                del self.first[Evidence.RAISED_ERROR]

    def causes(self) -> list[Hit]:
        """An error that came before a known one may have led to it, so both are given."""
        if self.evidence == Evidence.REMARK:
            return []
        earlier = self.first.get(Evidence.RAISED_ERROR) if self.evidence == Evidence.KNOWN_CAUSE else None
        return [hit for hit in (earlier, self.first[self.evidence]) if hit]


def _read(path: Path) -> Reading:
    reading, scan = Reading(path, tail(path)), Scan(path)
    for hit in scan:
        reading.add(hit)
    reading.thinned_from = scan.thinned_from
    suspect = reading.last_survived
    if suspect and suspect.text in reading.tail and reading.evidence == Evidence.EXIT_CODE:  # nothing else explains it
        reading.first[_evidence(suspect)] = suspect
    return reading


def _compare_timeouts(readings: list[Reading]) -> None:
    """NCCL reports only timeouts; that ranks sat in different operations shows from comparing them."""
    timed_out = [each for each in readings if "collective-timeout" in map(_id, each.causes())]
    if not timed_out or min(each.evidence for each in readings) < Evidence.ECHO:
        return
    waits: dict[str, str | None] = {}
    for hit in (hit for each in timed_out for hit in Scan(each.path)):
        if operation := re.search(r"collective operation timeout.*OpType=(\w+)", hit.text):
            waits.setdefault(operation[1], hit.rank)
    if len(waits) > 1:
        ranks = ", ".join(f"rank {rank} in {operation}" for operation, rank in waits.items())
        line = timed_out[0].first[Evidence.ECHO].line
        timed_out[0].first[Evidence.KNOWN_CAUSE] = Hit(line, f"timeouts in different collectives: {ranks}", "", "")


def _quotation(hit: Hit) -> str:
    """The part of a long line that holds the error, and the next line where this one only announces it."""
    text = hit.text
    if text.endswith(":") or "validation error" in text:  # pydantic's, of a DeepSpeed config
        text = " ".join([text, *hit.after.split("\n")[1:3]])
    text = " ".join(redact(text).split())
    found = (hit.cause.regex if hit.cause else ERROR).search(text)
    if found and found.end() > _QUOTED:
        text = "... " + text[max(0, found.start() - _QUOTED // 3) :]
    is_ranks_own = hit.rank and "local_rank" not in hit.text  # and not torchrun's word about that rank
    speaker = f"Rank {hit.rank}" if is_ranks_own else "The log"
    return f"{speaker} says: {text[:_QUOTED]}"


def _where_to_start(hit: Hit) -> str:
    inner = [frame for frame in hit.frames if frame.package not in ("torch", "python")]
    if inner and inner[-1].package:
        return f"Read {inner[-1].place}, where it arose, and search the issues of {inner[-1].package} for it."
    return "Start from there."


def _users_line(hit: Hit) -> str:
    own = [frame for frame in hit.frames if frame.package is None]
    if not own:
        return ""
    shows_code = own[-1].code and not ERROR.search(own[-1].code)
    code = f", `{redact(own[-1].code)[:120]}`" if shows_code else ""
    return f" The last line of the user's code is {own[-1].place}{code}."


def _finding(reading: Reading, hit: Hit) -> Finding:
    cause, file = hit.cause, str(reading.path)
    if cause is None:
        message = f"No known cause was found; this is the first error.{_users_line(hit)} {_quotation(hit)}"
        return Place(file, hit.line).error("unknown-cause", message, _where_to_start(hit))
    has_echoes = cause.role in (Role.CAUSE, Role.SYMPTOM) and _AFTERMATH.search(reading.tail)
    echoes = " The SIGTERMs or lost connections after it are consequences." if has_echoes else ""
    message = redact(f"{cause.meaning}{_users_line(hit)}{echoes}")
    return Place(file, hit.line).error(cause.id, f"{message} {_quotation(hit)}", cause.fix)


def _remarks(reading: Reading) -> Iterator[Finding]:
    """Healthy runs print them too, so they count only where nothing else explains the log."""
    remark = reading.first.get(Evidence.REMARK)
    is_explained = any(hit.cause for hit in reading.causes())
    if remark and not is_explained and not _HOUSEKEEPING.search(remark.text):
        yield replace(_finding(reading, remark), severity="warning")


def _left_unread(reading: Reading) -> Iterator[Finding]:
    if reading.thinned_from:
        message = f"It has over {MOST_READ:,} different lines of errors, so from here only its end was read."
        fix = "If the failure lies between, give that part alone."
        yield Place(str(reading.path), reading.thinned_from).note("not-worked-out", message, fix)


def _later_failure(reading: Reading) -> Iterator[Finding]:
    if reading.later:
        finding = _finding(reading, reading.later)
        message = (
            f"Further on is another failure, which follows from the first or is another attempt's. {finding.message}"
        )
        yield replace(finding, severity="warning", message=message)


def _best_of(readings: list[Reading], pasted: Collection[Path]) -> Iterator[Finding]:
    """The causes in the logs that say the most. Those of the other logs are their consequences."""
    best = min((each.evidence for each in readings), default=None)
    reported: set[str] = set()
    for reading in sorted(readings, key=lambda each: each.evidence):
        if best == Evidence.REMARK:
            yield check_ending(reading.path, reading.tail, reading.path in pasted)
        for hit in reading.causes():
            finding = _finding(reading, hit)
            if finding.id not in reported and reading.evidence == best:
                yield finding
            elif finding.id not in reported and hit.cause:
                message = f"This is a consequence of the failure in another log. {_quotation(hit)}"
                yield replace(finding, severity="note", message=message, fix="Mend that one.")
            reported.add(finding.id)
        yield from (each for each in _later_failure(reading) if each.id not in reported)


def check_logs(paths: list[Path], pasted: Collection[Path] = ()) -> Iterator[Finding]:
    """Several logs are taken to be the ranks or nodes of one run. A `pasted` text need not hold a log at all."""
    readings, undecided = [], []
    for path in paths:
        try:
            readings.append(_read(path))
        except (OSError, EOFError, zlib.error) as error:
            message = f"This log cannot be read: {first_line(error)}"
            yield Place(str(path)).error("unreadable", message, "Check that it is whole.")
    one_has_finished = any(each.has_finished for each in readings)
    for reading in readings:
        yield from _remarks(reading)
        yield from _left_unread(reading)
        is_slight = reading.evidence == Evidence.ANY_ERROR and one_has_finished
        if reading.causes() and (reading.has_finished or is_slight):  # whatever it was, the run got over it
            yield from (replace(_finding(reading, hit), severity="warning") for hit in reading.causes())
            yield from filter(None, [check_learning(reading.path, reading.tail)])
        else:
            undecided.append(reading)
    _compare_timeouts(undecided)
    yield from _best_of(undecided, pasted)
