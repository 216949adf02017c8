"""`rollouts.jsonl`: every rollout of a small run, and of a large one an even sample within a fixed size."""

import json
import math
from typing import Any

from launcher.run.folder import RunFolder
from launcher.run.journal import cut_after_step

_MOST_BYTES = 2**26


def write_rollouts(folder: RunFolder, groups: list[list[dict[str, Any]]], step: int, total_steps: int) -> None:
    """Each step may take an equal part of the file, for its first groups. Where none fits, steps take turns."""
    cut_after_step(folder.rollouts_file, step - 1)  # an earlier attempt may have got further
    texts = ["".join(json.dumps({"step": step} | line) + "\n" for line in group) for group in groups]
    room, kept = _MOST_BYTES / total_steps, 0
    while kept < len(texts) and sum(map(len, texts[: kept + 1])) <= room:
        kept += 1
    if not kept and texts and (step - 1) % math.ceil(len(texts[0]) / room) == 0:
        kept = 1
    with folder.rollouts_file.open("a", encoding="utf-8") as file:
        file.writelines(texts[:kept])
