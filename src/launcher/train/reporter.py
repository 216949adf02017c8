"""Rank 0's account of a run: metrics, events, and plain lines for whoever started it."""

import json
import math
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from launcher.files import write_atomically
from launcher.run.bad_rows import STEPS_COMPARED, usual_loss
from launcher.run.folder import RunFolder
from launcher.run.journal import cut_after_step, end_of, newest_first
from launcher.run.progress import Pace
from launcher.units import duration

_SETTLED = 6  # steps after which the speed is known


class Reporter:
    """Every rank calls it, and only the first writes."""

    def __init__(self, folder: RunFolder, say: Callable[[str], None], is_first: bool) -> None:
        self.folder, self._say, self.is_first = folder, say, is_first
        self.pace = Pace(0)
        self.losses: deque[float] | None = None
        """The last steps', where they say something of the data."""

    def note(self, text: str, kind: str = "note", **facts: Any) -> None:
        if self.is_first:
            self.folder.record_event(kind, text, **facts)
            self._say(text)

    def begin(self, step: int, total_steps: int) -> None:
        self.pace = Pace(total_steps)
        if self.is_first:
            cut_after_step(self.folder.metrics_file, step)  # the later ones are about to be trained again
            if self.folder.spikes_file.exists():
                cut_after_step(self.folder.spikes_file, step)
            if not self.folder.plan().sampling:
                last = islice(newest_first(self.folder.metrics_file), STEPS_COMPARED)
                self.losses = deque([float(line["loss"]) for line in last][::-1], STEPS_COMPARED)
            self.folder.set_status(state="running", steps=total_steps)
        self.note(
            f"Going on from step {step} of {total_steps}." if step else f"Training for {total_steps} steps.",
            "began",
            step=step,
            steps=total_steps,
            metrics_offset=end_of(self.folder.metrics_file),
        )

    def watch_for_spike(self, step: int, loss: float, rows: Callable[[], list[str]]) -> None:
        """The rows are noted now, since a stream could give them again only by reading up to that step."""
        if self.losses is None:
            return
        if (usual := usual_loss(loss, self.losses)) is not None:
            self.folder.append(self.folder.spikes_file, {"step": step, "loss": loss, "usual": usual, "rows": rows()})
        self.losses.append(loss)

    def step(self, line: dict[str, Any]) -> None:
        if self.is_first:
            # JSON has no NaN, and leaving the value out would hide it.
            self.folder.append(
                self.folder.metrics_file, {k: v if v is None or math.isfinite(v) else str(v) for k, v in line.items()}
            )
            self.pace.add(line)
            self._say(self.pace.line())
            if len(self.pace.recent) == _SETTLED or line["step"] == self.pace.total_steps:
                self._record_speed(line["step"])

    def _record_speed(self, step: int) -> None:
        plan, steps = self.folder.plan(), list(self.pace.recent)[1:] or self.pace.recent  # the first warms up
        seconds = sum(line["seconds"] for line in steps)
        rate, total = sum(line["tokens"] for line in steps) / seconds, self.pace.total_steps * seconds / len(steps)
        predicted = {
            name: getattr(plan, name) for name in ("tokens_per_second", "step_seconds", "total_seconds", "cost")
        }
        measured = dict(zip(predicted, (rate, seconds / len(steps), total, plan.cost_of(total)), strict=True))
        write_atomically(
            self.folder.speed_file, json.dumps({"predicted": predicted, "measured": measured}, indent=2) + "\n"
        )
        if plan.tokens_per_second and step < self.pace.total_steps:
            cost = "" if measured["cost"] is None else f" and cost {measured['cost']:,.2f}"
            self.note(
                f"It runs at {rate:,.0f} tokens/s, against {plan.tokens_per_second:,.0f} predicted. "
                f"In all, training will take about {duration(total)}{cost}.",
                step=step,
            )
