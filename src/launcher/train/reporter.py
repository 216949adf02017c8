"""Rank 0's account of a run: metrics, events, and plain lines for whoever started it."""

import math
from contextlib import suppress
from typing import Any, TextIO

from launcher.run.folder import RunFolder
from launcher.run.progress import Pace


class Reporter:
    def __init__(self, folder: RunFolder, console: TextIO, is_first: bool) -> None:
        self.folder, self.console, self.is_first = folder, console, is_first
        self.pace = Pace(0)

    def _say(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal must not end the run
            print(text, file=self.console)

    def note(self, text: str, kind: str = "note", **facts: Any) -> None:
        if self.is_first:
            self.folder.record_event(kind, text, **facts)
            self._say(text)

    def begin(self, step: int, total_steps: int) -> None:
        self.pace = Pace(total_steps)
        if self.is_first:
            self.folder.rewind_metrics(step)
            self.folder.set_status(state="running", steps=total_steps)
        self.note(
            f"Going on from step {step} of {total_steps}." if step else f"Training for {total_steps} steps.",
            "began",
            step=step,
            steps=total_steps,
        )

    def step(self, line: dict[str, Any]) -> None:
        if self.is_first:
            # JSON has no NaN, and leaving the value out would hide it.
            self.folder.append(
                self.folder.metrics_file, {k: v if v is None or math.isfinite(v) else str(v) for k, v in line.items()}
            )
            self.pace.add(line)
            self._say(self.pace.line())
