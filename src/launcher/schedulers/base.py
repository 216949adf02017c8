"""What the launcher asks of a scheduler: from outside a job, and from inside one."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

from launcher.hardware.inventory import Inventory
from launcher.plan.schema import Plan
from launcher.spec.schema import Hardware, Spec


class JobState(NamedTuple):
    """Of a job that has not ended."""

    is_running: bool
    text: str
    """In the scheduler's own words, such as `PENDING (Priority)`."""


class Submitted(NamedTuple):
    """A job that the scheduler has accepted."""

    job: str
    log: Path


class Allocation(NamedTuple):
    """The machines that a job was given, and where its ranks meet."""

    inventory: Inventory
    head_address: str
    port: int


class RunningJob(ABC):
    """A job as its own script sees it. `api/in_job.py` calls these in the order in which they stand."""

    id: str
    first_id: str
    """The one that the user was given, which differs in a job that took another's place."""
    is_restarted: bool

    @abstractmethod
    def replace_if_short(self, hardware: Hardware, script: str, arguments: list[str]) -> str | None:
        """Where it has too little to train, submits a job that has enough, and returns what to tell the user."""

    @abstractmethod
    def step_options(self) -> list[str]:
        """What the script needs to start a process on each node."""

    @abstractmethod
    def survey(self) -> str:
        """One line that describes this node."""

    @abstractmethod
    def allocation(self, surveys: str, hardware: Hardware) -> Allocation:
        """From the lines of all nodes. Refuses hardware that contradicts them."""

    @abstractmethod
    def as_allocated(self, spec: Spec, inventory: Inventory) -> Spec:
        """With what the job was asked for written in, so that `launch resume` can ask for it again."""


class Scheduler(ABC):
    """Renders, submits, follows and cancels a run's job. Each is in `schedulers/NAME/scheduler.py`, with no state."""

    script_name: ClassVar[str]
    """Of the file in the run folder that describes the job."""

    def serves(self, hardware: Hardware) -> bool:
        return False

    @abstractmethod
    def require(self, hardware: Hardware) -> None:
        """Refuses unless this machine can submit a job for that hardware."""

    @abstractmethod
    def check_path(self, folder: Path) -> None:
        """Refuses a run folder that it would misread."""

    @abstractmethod
    def time_limit(self, hardware: Hardware, seconds: float | None, factor: float) -> tuple[str | None, str]:
        """The limit and what to tell the user, for a run that takes `seconds`, within `factor` either way."""

    @abstractmethod
    def render(self, plan: Plan, folder: Path, python: str) -> str:
        """The text of `script_name`."""

    @abstractmethod
    def is_for(self, script: str, folder: Path) -> bool:
        """Whether that text, which the user may have edited, starts the run in this folder."""

    @abstractmethod
    def check_job(self, folder: Path) -> str | None:
        """Refuses a job that would not be accepted. Says when it would start, where the scheduler can tell."""

    @abstractmethod
    def submit(self, folder: Path, after_job: str | None) -> Submitted: ...

    @abstractmethod
    def state(self, job: str | None) -> JobState | None:
        """None if there is no job, it has ended, or this machine cannot ask."""

    @abstractmethod
    def cancel(self, job: str) -> None: ...

    @abstractmethod
    def enclosing_job(self) -> RunningJob | None:
        """The job of this scheduler that the calling process runs in."""
