"""From what the workers found for `launch eval --rows` to the user's file, and to the list that the report shows."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from launcher.data.readers.lines import line_numbers
from launcher.errors import Refusal
from launcher.files import write_atomically
from launcher.run.folder import RunFolder
from launcher.run.journal import Line, Tail

_OWN_KEYS = {"source", "file", "row", "unit", "split", "loss"}


def check_target(target: Path) -> None:
    """The option is easily taken for the name of the data to score, which must not then be overwritten."""
    if not target.parent.is_dir():
        raise Refusal(f"--rows writes to {target}, and there is no folder {target.parent}.")
    first = next(Tail(target).read(), None) if target.is_file() else None
    if target.exists() and not (isinstance(first, dict) and first.keys() == _OWN_KEYS):
        raise Refusal(
            f"--rows names the file to write, and {target} exists.", "Choose a new name. eval.path names data to score."
        )


def _count_lines(lines: list[Line]) -> None:
    """A stream reads a file from its middle, so it knows a row only by its first byte."""
    by_file = defaultdict(list)
    for line in lines:
        if line["unit"] == "byte" and Path(line["file"]).is_file():
            by_file[line["file"]].append(line)
    for file, own in by_file.items():
        numbers = line_numbers(Path(file), [line["row"] for line in own])
        for line in own:
            line |= {"row": numbers[line["row"]], "unit": "line"}


def hand_over(scratch: RunFolder, target: Path) -> dict[str, Any]:
    """Writes them with the highest loss first. Returns how many there are, and the worst with their text."""
    lines, worst = (list(Tail(file).read()) for file in (scratch.row_losses_file, scratch.worst_rows_file))
    _count_lines(lines + worst)
    lines.sort(key=lambda line: -line["loss"] if math.isfinite(line["loss"]) else -math.inf)
    for line in lines + worst:
        line["loss"] = line["loss"] if math.isfinite(line["loss"]) else str(line["loss"])  # JSON has no NaN
    write_atomically(target, "".join(json.dumps(line) + "\n" for line in lines))
    return {"examples": len(lines), "worst": worst}
