"""A launch, drawn: the plan as tables, and the steps as a bar."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from launcher.api.display import Display
from launcher.cli.plan_view import show_placement, show_plan
from launcher.cli.screen import console, say, tokenising
from launcher.run.folder import RunFolder
from launcher.run.progress import Pace
from launcher.run.supervise import Listener


class Screen(Display):
    """The command line's `Display`."""

    plan, placement, tokenising = staticmethod(show_plan), staticmethod(show_placement), staticmethod(tokenising)

    def say(self, text: str) -> None:
        say(text)

    def warn(self, text: str) -> None:
        say(text, "yellow")

    @contextmanager
    def training(self, folder: RunFolder) -> Iterator[Listener]:
        columns = (MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            yield _Steps(folder, bar)


class _Steps:
    def __init__(self, folder: RunFolder, bar: Progress) -> None:
        self.folder, self.bar = folder, bar
        self.pace = Pace(0)
        self.task = bar.add_task("starting the workers", total=None)

    def __call__(self, event: dict[str, Any]) -> None:
        if event["kind"] == "step":
            self.pace.add(event)
            self.bar.update(self.task, completed=event["step"], description=self.pace.summary())
            if not console.is_terminal or "eval_loss" in event:
                say(self.pace.line())
            return
        say(event["text"])
        if event["kind"] == "placed":
            show_placement(self.folder)
        elif event["kind"] == "began":
            self.pace = Pace(event["steps"])
            self.bar.update(self.task, total=event["steps"], completed=event["step"], description="")
