"""Where to look for bad data: the rows with the highest losses, and the rows of steps whose loss spiked."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

from launcher.run.folder import RunFolder
from launcher.run.journal import Line, Tail

STEPS_COMPARED, WORST_KEPT = 32, 20
_FEWEST_STEPS = 8
_DEVIATIONS, _LEAST_RISE = 6, 0.1
_TO_STANDARD_DEVIATION = 1.4826  # from the median absolute one, which an earlier spike does not inflate
_SPIKES_SHOWN = 20


def usual_loss(loss: float, before: Sequence[float]) -> float | None:
    """That of the steps `before`, if this one is a spike above it."""
    if len(before) < _FEWEST_STEPS:
        return None
    usual = statistics.median(before)
    spread = _TO_STANDARD_DEVIATION * statistics.median(abs(each - usual) for each in before)
    return usual if loss - usual > max(_DEVIATIONS * spread, _LEAST_RISE * abs(usual)) else None


def highest_spikes(folder: RunFolder) -> list[Line]:
    """In the order of their steps."""
    spikes = sorted(Tail(folder.spikes_file).read(), key=lambda line: line["usual"] - line["loss"])
    return sorted(spikes[:_SPIKES_SHOWN], key=lambda line: line["step"])


def place_of(line: Line) -> str:
    """For a line of `--rows`."""
    return ", ".join(filter(None, [line["file"], f"{line['unit']} {line['row']}"]))


def worst_rows(folder: RunFolder) -> dict[str, Any] | None:
    """Of the last `launch eval --rows`: its `step`, how many `examples` it scored, and the `worst` with their text."""
    return json.loads(folder.worst_rows_file.read_bytes()) if folder.worst_rows_file.is_file() else None
