"""What a real launch takes of the host and the card, watched from outside, against what its plan allowed."""

import json
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from launcher.check.result import Result, Skipped, attempt, require
from launcher.hardware.nvml import visible_cards
from launcher.run.folder import RunFolder
from launcher.units import GIB, size

# How far a predicted peak may be from the measured one. Too low is the worse.
LOWEST, HIGHEST = -0.10, 0.25
_LOOK_EVERY = 0.2


@dataclass
class Footprint:
    """The most bytes that a launch's processes held together."""

    host: int = 0
    card: int = 0
    """With the CUDA context and the allocator's cache."""


def _own_memory(process: psutil.Process, scratch: Path) -> int:
    """What the kernel cannot drop, as it can the pages of mapped files. Pinned memory counts as shared."""
    kinds = "Anon" if _is_in_ram(scratch) else "Anon|Shmem"  # or the mapped weights would count as shared too
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * sum(map(int, re.findall(rf"Rss(?:{kinds}):\s*(\d+)", status)))
    return 0


@cache
def _is_in_ram(folder: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    return max(mounts, key=lambda each: len(each.mountpoint)).fstype == "tmpfs"


@contextmanager
def watching(scratch: Path) -> Iterator[Footprint]:
    """The peaks of this process's descendants."""
    peaks, ended, before = Footprint(), threading.Event(), visible_cards()
    older = set(psutil.Process().children())

    def watch() -> None:
        while not ended.wait(_LOOK_EVERY):
            family = set(psutil.Process().children(recursive=True)) - older
            peaks.host = max(peaks.host, sum(_own_memory(process, scratch) for process in family))
            taken = [then.free_bytes - now.free_bytes for then, now in zip(before, visible_cards(), strict=True)]
            peaks.card = max([peaks.card, *taken])

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield peaks
        finally:
            ended.set()
        watcher.result()


def judge_peak(predicted: int, measured: int) -> str:
    error = predicted / measured - 1
    return require(LOWEST <= error <= HIGHEST, f"tensors {size(measured)}, predicted {size(predicted)} ({error:+.1%})")


def _judge_total(planned: int, measured: int) -> str:
    if not measured:
        raise Skipped("this system does not report it")
    return require(measured <= planned, f"{measured / GIB:.2f} GiB, planned {planned / GIB:.2f} GiB")


def judge_launch(name: str, run: Path, peaks: Footprint) -> Iterator[Result]:
    folder = RunFolder(run)
    plan = folder.plan()
    if plan.device_type == "cuda":
        rank, tensors = plan.ranks[0], json.loads(folder.memory_file.read_bytes())["ranks"][0]["measured_bytes"]
        yield attempt(f"{name}: peak", judge_peak, rank.peak_bytes, tensors)
        yield attempt(f"{name}: the whole card", _judge_total, rank.peak_bytes + rank.headroom_bytes, peaks.card)
    yield attempt(f"{name}: host RAM", _judge_total, plan.host_peak_bytes, peaks.host)
