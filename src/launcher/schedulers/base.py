"""What the launcher asks of a scheduler: from outside a job, and from inside one."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from pydantic import BaseModel, TypeAdapter

from launcher.hardware.inventory import Inventory
from launcher.plan.schema import Plan
from launcher.spec.schema import Hardware, Spec


class JobState(NamedTuple):
    """Of a job that has not ended."""

    is_running: bool
    text: str
    """In the scheduler's own words, such as `PENDING (Priority)`."""


class Report(NamedTuple):
    """How a job is doing whose run folder this machine cannot see."""

    state: Literal["queued", "running", "stopped", "failed", "finished"]
    text: str
    """Such as why it waits. Once it has ended, its own last words."""
    log: str = ""
    """The last lines."""


class Submitted(NamedTuple):
    """A job that the scheduler has accepted."""

    job: str
    log: str
    """A path, or the command that shows it."""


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
    has_script: ClassVar[bool] = True

    def replace_if_short(self, hardware: Hardware, script: str, arguments: list[str]) -> str | None:
        """Where it has too little to train, submits a job that has enough, and returns what to tell the user."""
        return None

    def step_options(self) -> list[str]:
        """What the script needs to start a process on each node."""
        return []

    @abstractmethod
    def survey(self) -> str:
        """One line that describes this node."""

    @abstractmethod
    def allocation(self, surveys: str, hardware: Hardware) -> Allocation:
        """From the lines of all nodes. Refuses hardware that contradicts them."""

    @abstractmethod
    def as_allocated(self, spec: Spec, inventory: Inventory) -> Spec:
        """With what the job was asked for written in, so that `launch resume` can ask for it again."""


class Order(BaseModel):
    """What a job is to run, with every path as its nodes see it."""

    spec: Spec
    """Its `output_dir` is the run folder."""
    stages: dict[str, Spec]
    resumed_with: tuple[str, ...]
    allows_changes: bool
    working_dir: Path
    place: Path
    """A folder of the job's own, which all its nodes share."""


FINISHED, FAILED, REFUSED, STOPPED, EVICTED = 0, 1, 2, 3, 75
"""How a pod ends. Only the first is a success, and only after the last is it started again."""


class PodJob(RunningJob):
    """A job that has no script around its nodes. Each starts by itself, and `api/in_pods.py` has them meet."""

    has_script = False
    node: int
    nodes: int
    head_name: str
    """Of node 0, for the others to look up."""

    @abstractmethod
    def order(self) -> Order:
        """Refuses one that another version of the launcher wrote."""

    @abstractmethod
    def unpack(self, order: Order) -> None:
        """Puts the user's code where the order says that it is."""

    @abstractmethod
    def is_asked_to_stop(self) -> bool: ...

    @abstractmethod
    def leave_word(self, text: str) -> None:
        """Why it ends, for the scheduler to show."""


STAGES_SENT = "job.stages.json"
"""In the folder of a job that shares no files: each stage's spec."""


def sent_stages(folder: Path) -> dict[str, Spec]:
    file = folder / STAGES_SENT
    return TypeAdapter(dict[str, Spec]).validate_json(file.read_bytes()) if file.exists() else {}


class Scheduler(ABC):
    """Renders, submits, follows and cancels a run's job. Each is in `schedulers/NAME/scheduler.py`, with no state."""

    script_name: ClassVar[str]
    """Of the file in the run folder that describes the job."""

    shares_files: ClassVar[bool] = True
    """Otherwise the job has its own run folder, and the one here holds only the plan and the job's name."""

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

    def report(self, job: str) -> Report | None:
        """This and the next three are only for one that shares no files. None once it has forgotten the job."""
        raise NotImplementedError

    def ask_to_stop(self, job: str) -> None:
        raise NotImplementedError

    def show_log(self, job: str, node: int, follow: bool) -> None:
        raise NotImplementedError

    def place_of(self, plan: Plan, folder: Path) -> str:
        """Where the job's own run folder is, in words."""
        raise NotImplementedError

    @abstractmethod
    def enclosing_job(self) -> RunningJob | None:
        """The job of this scheduler that the calling process runs in."""
