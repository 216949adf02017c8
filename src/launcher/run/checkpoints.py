"""The checkpoints of a run, as seen from outside: which there are, whether they are whole, and which to keep."""

import re
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from launcher.errors import Refusal
from launcher.files import remove_folder
from launcher.run.folder import RunFolder

CHECKPOINT_FORMAT = 1
MANIFEST = "checkpoint.json"


class Counters(BaseModel):
    """The loop's own state, which each checkpoint keeps."""

    step: int = 0
    updates: int = 0
    """Steps that changed the weights: AdamW's own count. The others were skipped by fp16's loss scaling."""
    loss_scale: float = 1.0
    good_steps: int = 0
    """Since the loss scale last changed."""
    best_step: int | None = None
    best_eval_loss: float | None = None
    stale_evaluations: int = 0
    """Those since the last gain, for `eval.patience`."""
    eval_loss_before: float | None = None
    """The untuned model's."""
    eval_fingerprint: str | None = None
    """Of the examples that these losses were measured on."""
    ended_of: int | None = None
    """Where the task or `eval.patience` ended the run here, how many steps it was to have."""


class Manifest(BaseModel):
    """`checkpoint.json`: all of a checkpoint that is not a tensor. It is written last."""

    format: int = CHECKPOINT_FORMAT
    counters: Counters
    source_state: dict[str, Any] = {}
    """The step source's, after this step."""
    seed: int
    """With the step and rank, it gives every random number generator's state."""
    precision: str
    optimizer_layout: str
    """`portable`, or the one layout that 8-bit state belongs to."""
    data_fingerprint: str
    frozen_fingerprints: dict[str, str] = {}
    """Of the weights that the run reads and the checkpoint does not hold, by the key that names them; and of
    the model's config."""
    files: dict[str, tuple[int, int]] = {}
    """Each file's size and CRC-32."""


def file_check(path: Path) -> tuple[int, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return size, checksum


@dataclass(frozen=True)
class Checkpoint:
    """One `step-N` folder, which may be damaged."""

    path: Path
    step: int

    def manifest(self) -> Manifest:
        manifest = Manifest.model_validate_json((self.path / MANIFEST).read_bytes())
        if manifest.format != CHECKPOINT_FORMAT:
            raise Refusal(
                f"{self.path} has format {manifest.format}, and this version reads {CHECKPOINT_FORMAT}. Upgrade launch."
            )
        return manifest

    def damage(self, part: int = 0, parts: int = 1, contents: bool = True) -> str | None:
        """What is wrong with it, if anything. Ranks each check a part of the files."""
        try:
            manifest = self.manifest()
        except (OSError, ValidationError):
            return f"{MANIFEST} is missing or unreadable"
        if manifest.counters.step != self.step:
            return f"it holds step {manifest.counters.step}"
        for name, (size, checksum) in sorted(manifest.files.items())[part::parts]:
            file = self.path / name
            if not file.is_file():
                return f"{name} is missing"
            if file.stat().st_size != size:
                return f"{name} has {file.stat().st_size:,} bytes of {size:,}"
            if contents and file_check(file)[1] != checksum:
                return f"{name} fails its checksum"
        return None


def checkpoint_path(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step}"


def list_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Newest first."""
    named = ((path, re.fullmatch(r"step-(\d+)", path.name)) for path in folder.checkpoints.glob("step-*"))
    return sorted((Checkpoint(path, int(match[1])) for path, match in named if match), key=lambda each: -each.step)


def newest_complete(folder: RunFolder) -> Checkpoint | None:
    """By file sizes alone; the workers check the contents."""
    return next((each for each in list_checkpoints(folder) if not each.damage(contents=False)), None)


def best_kept(folder: RunFolder) -> Checkpoint | None:
    """The one with the lowest evaluation loss, unless it was never saved or has been pruned."""
    newest = newest_complete(folder)
    best = newest and newest.manifest().counters.best_step
    return next((each for each in list_checkpoints(folder) if each.step == best), None)


def result_choice(folder: RunFolder) -> str:
    """Which checkpoint `model/` is made from. `eval.patience` may have been added after the best one had gone."""
    return "best" if folder.plan().spec.eval.patience and best_kept(folder) else "last"


def choose(folder: RunFolder, which: str) -> tuple[Checkpoint, list[str]]:
    """The whole checkpoint for `last`, `best` or a step, and notes on damaged ones that were passed over."""
    found, notes = list_checkpoints(folder), list[str]()
    if which == "best":
        if not (best := best_kept(folder)):
            raise Refusal(f"{folder.path} kept no best checkpoint.", "Train with checkpoint.keep_best=true.")
        which = str(best.step)
    for checkpoint in found:
        if which in ("last", str(checkpoint.step), checkpoint.path.name):
            if (damage := checkpoint.damage()) is None:
                return checkpoint, notes
            notes.append(f"Checkpoint {checkpoint.path.name} is damaged: {damage}.")
    steps = ", ".join(str(each.step) for each in found)
    raise Refusal(f"{folder.path} has no whole checkpoint for {which!r}.", *notes, steps and f"It has steps {steps}.")


def prune(folder: RunFolder, keep: int, protected: Sequence[int | None]) -> None:
    for checkpoint in list_checkpoints(folder)[keep:]:
        if checkpoint.step not in protected:
            remove_folder(checkpoint.path)


def remove_unfinished(folder: RunFolder) -> None:
    for path in folder.checkpoints.glob(".step-*"):
        shutil.rmtree(path, ignore_errors=True)


def set_aside(checkpoint: Checkpoint) -> Path:
    """Out of the way of training, but not deleted."""
    name, number = f"damaged-{checkpoint.path.name}", 1
    while (target := checkpoint.path.with_name(name if number == 1 else f"{name}-{number}")).exists():
        number += 1
    return checkpoint.path.rename(target)
