"""The lines of a log that tell of a failure, read as a stream."""

import gzip
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import re2

from launcher.failures.catalogue import CAUSES, classify_line, is_warning
from launcher.failures.cause import Cause
from launcher.failures.tracebacks import Frame, frames, is_code

# In bytes: what is read at once, and what is kept before and after a line.
_BLOCK, _CONTEXT, _NEAR, _LONGEST_LINE = 2**21, 2**16, 2**14, 4000
MOST_READ = 1000
# A post's title repeats its error, and only the repeat has the traceback.
_REPEATS = 3
ERROR = re.compile(
    r"\b\w*(Error|Exception)(:|$)|\berror:|\b(FATAL|LLVM ERROR)\b:|^(\S+ )?StopIteration$"
    r"|Assertion `.*' failed|INTERNAL ASSERT FAILED|^Error .* at line \d+ in file"  # of C, torch and bitsandbytes
)
_ECHO = re.compile(
    r"SIGTERM|signal: 15|ChildFailedError|SignalException|srun: error|CANCELLED|KeyboardInterrupt"
    r"|CalledProcessError|ProcessRaisedException|Last error:$|Caught \w+ in (replica|DataLoader|pin memory)"
    r"|CheckpointException ranks"
)
_NO_ERROR = re.compile(r"(\w+ |^\W*)(the |this |an |following )+error:\W*$| [Ee]rror: -?\d+\.\d+")  # prose, or a metric
_RANK = re.compile(r"\[rank ?(\d+)\]|^\s*(\d+): |local_rank: (\d+)", re.IGNORECASE)
_TRACEBACK_START = re.compile(r"Traceback \(most recent|^(?:\S+ +)?[\w.]*(?:Error|Exception): ", re.MULTILINE)
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_IGNORED = re.compile(r"Exception ignored|--- Logging error ---|in _run_finalizers")
# What a web page makes of spaces and quotes.
_TYPESET = {
    typeset.encode(): plain.encode() for typeset, plain in zip("\N{NO-BREAK SPACE}‘’“”", " ''\"\"", strict=True)
}


@dataclass(frozen=True)
class Hit:
    """A line of a log that may tell of a failure, with its number and the text around it."""

    line: int
    text: str
    before: str
    after: str

    @cached_property
    def rank(self) -> str | None:
        found = _RANK.search(self.text)
        return next(filter(None, found.groups())) if found else None

    def _is_own(self, line: str) -> bool:
        label = _RANK.match(line)
        return label is None or self.rank in label.groups()

    @cached_property
    def _own_output(self) -> tuple[str, str]:
        """This rank's lines, out of the interleaved ones: those before its traceback, and that."""
        own = "\n".join(filter(self._is_own, self.before.split("\n")))
        start = max((found.start() for found in _TRACEBACK_START.finditer(own)), default=max(0, len(own) - _NEAR))
        return own[:start], own[start:]

    @property
    def traceback(self) -> str:
        return self._own_output[1] if self.frames else ""

    @cached_property
    def frames(self) -> list[Frame]:
        """Empty where other output lies between the last frame and this line."""
        last_lines = "\n".join(self._own_output[1].split("\n")[-20:])
        return frames(self._own_output[1]) if ERROR.search(self.text) and frames(last_lines) else []

    @property
    def is_chained(self) -> bool:
        """Whether it was raised while the error before it was handled."""
        return bool(_CHAINED.search(self._own_output[0][-300:]))

    @property
    def _heading(self) -> str:
        """What stands just before its traceback, and after any earlier error."""
        return re.split(r"\w+Error: ", self._own_output[0][-300:])[-1]

    @property
    def is_ignored(self) -> bool:
        """As an error in a destructor, a finaliser or a log record's formatting is."""
        return bool(_IGNORED.search(self._heading + self.traceback[:400]))

    @property
    def is_in_side_thread(self) -> bool:
        return "Exception in thread" in self._heading

    @cached_property
    def cause(self) -> Cause | None:
        return classify_line(self.text, self.traceback)

    @property
    def is_telling(self) -> bool:
        if is_warning(self.text):
            return self.cause is not None and self.cause.in_warning
        if self.cause:
            return True
        return bool(ERROR.search(self.text)) and not (_ECHO.search(self.text) or _NO_ERROR.search(self.text))


@cache
def _any_failure() -> Any:
    """All patterns as one automaton, which reads each byte once however many there are."""
    options = re2.Options()
    options.encoding, options.max_mem = re2.Options.Encoding.LATIN1, 2**26
    options.never_capture = options.never_nl = True
    union = "|".join([ERROR.pattern, r"Error\x1b", *(each.pattern for each in CAUSES)])
    return re2.compile(f"(?m){union}".encode(), options)


def _as_printed(raw: bytes) -> bytes:
    for typeset, plain in _TYPESET.items():
        raw = raw.replace(typeset, plain)
    return raw


def _blocks(path: Path) -> Iterator[bytes]:
    """Whole lines, where a line is no longer than a block."""
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        while block := file.read(_BLOCK):
            block = _as_printed(block + file.readline(_BLOCK))
            yield block.replace(b"\0", b"") if b"\0" in block[:64] else block  # UTF-16, as PowerShell redirects it


def _spans(lines: bytes) -> Iterator[tuple[int, int]]:
    """Of the lines that match."""
    end = 0
    while found := _any_failure().search(lines, end):
        earliest, latest = max(end, found.start() - _LONGEST_LINE), min(len(lines), found.end() + _LONGEST_LINE)
        start = max(earliest, lines.rfind(b"\n", earliest, found.start()) + 1)
        end = lines.find(b"\n", found.end(), latest)
        end = latest if end < 0 else end
        yield start, min(end, start + 2 * _LONGEST_LINE)


def _text(raw: bytes) -> str:
    """Without colours."""
    return re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", raw.decode(errors="replace").replace("\r\n", "\n"))


def _shape(lines: bytes) -> bytes:
    """Without numbers, except those of the signals that tell a cause."""
    for number, letter in ((b" -9", b" -k"), (b" -7", b" -b"), (b" -11", b" -s")):
        lines = lines.replace(number, letter)
    return lines.translate(None, b"0123456789")


class Scan:
    """A log's telling lines. Those that differ only in their numbers are of one kind, of which a few are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen = Counter[int]()  # by the hash of a line's shape
        self._left = MOST_READ
        self._too_common: set[bytes] = set()
        self.thinned_from: int | None = None
        """The line after which only the end was read, in a log with more than `MOST_READ` kinds of error."""

    def _without_repeats(self, lines: bytes) -> bytes:
        """Blanking them all at once is many times faster than finding each."""
        if not self._too_common:
            return lines
        shaped = zip(lines.split(b"\n"), _shape(lines).split(b"\n"), strict=True)
        return b"\n".join([b"\n" * len(line) if shape in self._too_common else line for line, shape in shaped])

    def _new_spans(self, block: bytes, is_the_end: bool) -> list[tuple[int, int]]:
        """At the log's end, each kind's last line too: an error that the run got over many times may end it."""
        lines, spans, repeats = block.replace(b"\r", b"\n"), [], {}  # a progress bar's carriage return ends a line
        for start, end in _spans(lines if is_the_end else self._without_repeats(lines)):
            shape = _shape(block[start:end])
            self._seen[hash(shape)] += 1
            if self._seen[hash(shape)] <= _REPEATS:
                spans.append((start, end))
            else:
                repeats[shape] = (start, end)
        if is_the_end:
            return sorted([*spans, *repeats.values()])
        self._too_common.update(islice(repeats, MOST_READ - len(self._too_common)))
        return spans

    def _chosen(self, block: bytes, line: int, is_the_end: bool) -> list[tuple[int, int]]:
        if self.thinned_from and not is_the_end:
            return []
        spans = self._new_spans(block, is_the_end)
        first, rest = spans[: self._left], spans[self._left :]
        last = rest[-MOST_READ:] if is_the_end else []
        self._left -= len(first)
        if len(last) < len(rest) and not self.thinned_from:
            self.thinned_from = line + block.count(b"\n", 0, rest[0][0])
        return first + last

    def __iter__(self) -> Iterator[Hit]:
        line, previous = 1, b""
        for block, following in pairwise(chain(_blocks(self.path), [b""])):
            counted = 0
            for start, end in self._chosen(block, line, is_the_end=len(following) < _BLOCK // 4):
                text = _text(block[start:end]).strip()
                if is_code(text):
                    continue
                start += len(block[start:end]) - len(block[start:end].lstrip())
                line, counted = line + block.count(b"\n", counted, start), start
                before = block[start - _CONTEXT : start] if start > _CONTEXT else (previous + block[:start])[-_CONTEXT:]
                hit = Hit(line, text, _text(before), _text(block[end : end + _NEAR]))
                if hit.is_telling:
                    yield hit
            line, previous = line + block.count(b"\n", counted), block[-_CONTEXT:]


def tail(path: Path) -> str:
    last = b""
    if path.suffix == ".gz":
        for block in _blocks(path):
            last = (last + block)[-_CONTEXT:]
    else:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _CONTEXT))
            last = file.read(_CONTEXT).replace(b"\0", b"")
    return _text(_as_printed(last))
