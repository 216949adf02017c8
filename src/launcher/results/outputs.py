"""What a run's live model gave for excerpts of its own examples. Each checkpoint keeps it, for the proof."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

OUTPUTS_FILE = "outputs.json"


@dataclass(frozen=True)
class Outputs:
    """The contents of `outputs.json`."""

    ids: list[list[int]]
    """The excerpts, all of one length."""
    values: list[list[float]]
    """For each, the log-probability of every token but the first; or a score head's outputs at its last."""
    bits: int
    """The significant bits of the coarsest arithmetic that gave them."""
    with_media: dict[str, Any] | None = None
    """For a made-up prompt with an image or a recording: their `kinds`, its `text` and `ids`, and the last `values`."""
    of_texts: dict[str, Any] | None = None
    """In place of `ids`, for plain inputs: made-up `texts`, what their outputs are, and the `max_length`."""

    def save(self, checkpoint: Path) -> Path:
        (file := checkpoint / OUTPUTS_FILE).write_text(json.dumps(asdict(self)) + "\n", encoding="utf-8")
        return file


def recorded_outputs(checkpoint: Path) -> Outputs | None:
    file = checkpoint / OUTPUTS_FILE
    return Outputs(**json.loads(file.read_bytes())) if file.is_file() else None
