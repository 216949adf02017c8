"""Compiled kernels, kept between runs in `hardware.cache_dir`.

torch's own cache is in a node's temporary folder, which jobs and containers lose. It stays there, as ranks that share a
compiler's folder over a network break each other's files. One file holds a copy, and is replaced whole.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import torch

from launcher.files import write_atomically
from launcher.plan.schema import Plan


def _file(plan: Plan, device: str) -> Path:
    """torch checks each entry itself. The name only keeps unlike runs from replacing each other's."""
    run = (torch.__version__, device, plan.model.name, plan.precision, plan.spec.method, plan.spec.speed)
    return Path(plan.spec.hardware.cache_dir, "kernels", hashlib.sha256(repr(run).encode()).hexdigest()[:16])


def load_kernels(plan: Plan, device: str) -> None:
    with suppress(OSError):
        torch.compiler.load_cache_artifacts(_file(plan, device).read_bytes())


def save_kernels(plan: Plan, device: str) -> None:
    """A run needs no cache, so one that cannot be written is no failure."""
    if compiled := torch.compiler.save_cache_artifacts():
        with suppress(OSError):
            (file := _file(plan, device)).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, compiled[0])
