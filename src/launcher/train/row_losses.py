"""`launch eval --rows`: each example's loss, with the row that it came from."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import Any

from launcher.data.step_sources.base import Selection
from launcher.run.bad_rows import WORST_KEPT
from launcher.run.folder import RunFolder
from launcher.tasks.protocol import Split
from launcher.train.loop import Loop

_AT_A_TIME = 1024  # on any hardware, since an embedding's loss depends on the rows beside it
_SHOWN_CHARACTERS = 1000


def _parts(selections: Iterator[Selection]) -> Iterator[Selection]:
    size = _AT_A_TIME
    return (each.take(slice(start, start + size)) for each in selections for start in range(0, len(each), size))


def _scored(loop: Loop, split: Split, steps: int) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each line with its example. Only rank 0 reads those."""
    selections = loop.source.trained(steps) if split == "train" else iter([loop.held_out])
    for part in _parts(selections):
        loop.task.preview("eval", part, loop.passes.measure)
        losses = loop.source.losses(part, loop.passes.losses)
        for index, example, loss in (
            zip(part.indices.tolist(), part, losses, strict=True) if loop.group.is_first else ()
        ):
            origin = loop.task.origin(example)
            place = origin._asdict() if origin else {"source": split, "file": None, "row": index + 1, "unit": "example"}
            yield place | {"split": split, "loss": loss}, example


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def write_row_losses(loop: Loop, folder: RunFolder, splits: Sequence[Split], steps: int) -> None:
    """Into a scratch folder, as they come. The worst are written again at the end, with their text."""
    loop.watchdog.enter("evaluation")
    worst: list[tuple[float, int, dict[str, Any], Any]] = []
    numbers = count()  # equal losses are told apart by these
    for line, example in chain.from_iterable(_scored(loop, split, steps) for split in splits):
        folder.append(folder.row_losses_file, line)
        entry = (math.inf if math.isnan(line["loss"]) else line["loss"], -next(numbers), line, example)
        (heapq.heappush if len(worst) < WORST_KEPT else heapq.heappushpop)(worst, entry)
    for *_, line, example in sorted(worst, reverse=True):
        folder.append(folder.worst_rows_file, line | {"text": _shortened(loop.task.as_text(example))})
