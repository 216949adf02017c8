"""Compiled kernels, kept between runs in `hardware.cache_dir`.

torch's own cache is in a node's temporary folder, which jobs and containers lose. It stays there, as ranks that share a
compiler's folder over a network break each other's files. Files that are replaced whole hold a copy.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

import torch

from launcher.files import write_atomically
from launcher.plan.schema import Plan

# Each has a file, since of a process's second save torch loads only what was compiled after the first.
Moment = Literal["start", "end"]


def _file(plan: Plan, device: str, moment: Moment) -> Path:
    """torch checks each entry itself. The name only keeps unlike runs from replacing each other's."""
    run = (torch.__version__, device, plan.model.name, plan.precision, plan.spec.method, plan.spec.speed)
    name = hashlib.sha256(repr(run).encode()).hexdigest()[:16]
    return Path(plan.spec.hardware.cache_dir, "kernels", f"{name}-{moment}")


def load_kernels(plan: Plan, device: str) -> None:
    for moment in get_args(Moment):
        with suppress(OSError):
            torch.compiler.load_cache_artifacts(_file(plan, device, moment).read_bytes())


def save_kernels(plan: Plan, device: str, moment: Moment) -> None:
    """A run needs no cache, so one that cannot be written is no failure."""
    if compiled := torch.compiler.save_cache_artifacts():
        with suppress(OSError):
            (file := _file(plan, device, moment)).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, compiled[0])
