"""How a launch tells what it is doing. This one prints plain lines, and the command line's draws."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from launcher.plan.schema import Plan
from launcher.plan.wording import choices, overview
from launcher.run.folder import RunFolder
from launcher.run.progress import Pace
from launcher.run.supervise import Listener
from launcher.terminal import printable


class Display:
    """Where a `Job` or a `Run` sends what it has to say. Subclass it, and pass it as `display=`."""

    def say(self, text: str) -> None:
        print(printable(text), flush=True)

    def warn(self, text: str) -> None:
        self.say(text)

    def plan(self, plan: Plan) -> None:
        for name, value, *_ in (*overview(plan), *choices(plan)):
            self.say(f"{name:<26}{value}")
        for warning in (*(plan.data.notices if plan.data else ()), *plan.warnings):
            self.warn(warning)

    def placement(self, folder: RunFolder) -> None:
        self.say(f"Each rank's placement is in {folder.placement_file}")

    @contextmanager
    def tokenising(self) -> Iterator[Callable[[str, int], None]]:
        """Gives what to call with a source's path and the rows read so far."""
        yield lambda path, rows: None

    @contextmanager
    def training(self, folder: RunFolder) -> Iterator[Listener]:
        """For one attempt."""
        pace = Pace(0)

        def listen(event: dict[str, Any]) -> None:
            nonlocal pace
            if event["kind"] == "began":
                pace = Pace(event["steps"])
            if event["kind"] == "step":
                pace.add(event)
            self.say(pace.line() if event["kind"] == "step" else event["text"])

        yield listen
