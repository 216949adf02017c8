"""The run folder: what lies where, and who may write to it."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from launcher import migration
from launcher.errors import Refusal, first_line
from launcher.files import locked, write_atomically
from launcher.plan.schema import PLAN_FORMAT, Plan
from launcher.run.journal import Tail, newest_first
from launcher.spec.run_as_model import stage_folders

State = Literal["planned", "queued", "starting", "running", "stopped", "failed", "finished"]


class Status(BaseModel):
    """`status.json`: the state that was last written. `run/summary.py` checks it against what is alive."""

    format: int = 1
    state: State = "planned"
    steps: int | None = None
    job: str | None = None
    """The job that last had this run."""
    job_folder: str | None = None
    """Where that job trains. A copy of the folder is not that job's."""
    after: str | None = None
    """The run that must finish before this one starts."""
    began_at_step: int = 0
    idle_restarts: int = 0
    """How often in a row the scheduler has restarted the job from the same step."""
    failure: str | None = None


class RunFolder:
    """The paths of one run, with its plan, its status and its locks."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))  # drops `..` but keeps links
        self.plan_file = self.path / "plan.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.rollouts_file = self.path / "rollouts.jsonl"
        self.events_file = self.path / "events.jsonl"
        self.placement_file = self.path / "placement.json"
        self.memory_file = self.path / "memory.json"
        self.speed_file = self.path / "speed.json"
        self.evaluation_file = self.path / "evaluation.json"
        self.spikes_file = self.path / "spikes.jsonl"
        self.worst_rows_file = self.path / "worst_rows.json"
        self.logs = self.path / "logs"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.inputs = self.path / "inputs"
        self.base_file = self.path / "base_model.txt"
        """Where a local base lies. The result's own files do not say, as they may be published."""
        self.task_source = self.path / "task"
        self.control = self.path / ".control"
        self.evaluation_request = self.control / "evaluate.json"
        """In a scratch folder: the checkpoints that its workers are to evaluate, with null for the untuned model."""
        self.row_losses_file = self.control / "rows.jsonl"
        """In a scratch folder: each example's loss."""
        self.attempt = self.control / "attempt"
        """What the processes of the current attempt tell each other. Emptied before each."""
        self.stop_file = self.attempt / "stop"

    @classmethod
    def existing(cls, name: str) -> "RunFolder":
        """By path, or by name under ./runs. The folder of all stages stands for the one whose turn it is."""
        for path in (Path(name).expanduser(), Path("runs", name)):
            if stages := stage_folders(path):
                return cls(stages[0]).current_stage()
            if (path / "plan.json").is_file():
                return cls(path)
        raise Refusal(f"{name} is not a run folder: it has no plan.json.", "`launch runs` lists them.")

    def stages(self) -> list["RunFolder"]:
        """All of those that it is one of."""
        paths = stage_folders(self.path.parent)
        return [RunFolder(path) for path in paths] if self.path in paths else []

    def later_stages(self) -> list["RunFolder"]:
        """Those that have not finished."""
        later = list(dropwhile(lambda each: each.path != self.path, self.stages()))[1:]
        return [each for each in later if each.status().state != "finished"]

    def next_stage(self) -> "RunFolder | None":
        """None until this one has finished."""
        return next(iter(self.later_stages()), None) if self.status().state == "finished" else None

    def current_stage(self) -> "RunFolder":
        """The first from this one on that has not finished, or else the last."""
        if self.status().state != "finished":
            return self
        return self.next_stage() or [self, *self.stages()][-1]

    def plan(self) -> Plan:
        try:
            saved = json.loads(self.plan_file.read_text(encoding="utf-8"))
            if (version := saved["format"]) != PLAN_FORMAT:
                raise Refusal(
                    f"{self.plan_file} has format {version}, and this version reads {PLAN_FORMAT}. Upgrade launch."
                )
            migration.plan(saved)
            return Plan.model_validate_json(json.dumps(saved))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Refusal(f"cannot read {self.plan_file}: {first_line(error)}") from None

    def status(self) -> Status:
        try:
            status = Status.model_validate_json((self.path / "status.json").read_bytes())
        except (OSError, ValidationError):
            return Status()
        is_copy = status.job_folder and os.path.isdir(status.job_folder) and not self.path.samefile(status.job_folder)
        return status.model_copy(update={"job": None, "job_folder": None}) if is_copy else status

    def set_status(self, **changes: Any) -> None:
        changes |= {"job_folder": str(self.path)} if changes.get("job") else {}
        status = self.status().model_copy(update={"failure": None, **changes})
        write_atomically(self.path / "status.json", status.model_dump_json(indent=2) + "\n")

    def log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def metrics(self) -> list[dict[str, Any]]:
        return list(Tail(self.metrics_file).read())

    def last_step(self) -> int:
        return next((int(line["step"]) for line in newest_first(self.metrics_file)), 0)

    def append(self, file: Path, record: dict[str, Any]) -> None:
        with file.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(record) + "\n")

    def record_event(self, kind: str, text: str = "", **facts: Any) -> None:
        self.append(self.events_file, {"time": round(time.time(), 3), "kind": kind, "text": text, **facts})

    def request_stop(self) -> None:
        """The text tells a user's stop from a batch script's, after which the job is requeued."""
        with suppress(FileNotFoundError):  # no attempt has begun
            self.stop_file.write_text("asked by the user")

    def begin_attempt(self) -> None:
        shutil.rmtree(self.attempt, ignore_errors=True)
        self.attempt.mkdir(parents=True, exist_ok=True)
        self.logs.mkdir(exist_ok=True)

    @contextmanager
    def claim(self, *roles: Literal["launcher", "workers"]) -> Iterator[None]:
        self.control.mkdir(exist_ok=True)
        with ExitStack() as stack:
            for role in roles:
                for attempt in range(5):  # `launch status` holds a lock for an instant to test it
                    with suppress(BlockingIOError):
                        stack.enter_context(locked(self.control / f"{role}.lock", wait=False))
                        break
                    time.sleep(0.05 * attempt)
                else:
                    raise Refusal(
                        f"{self.path} is in use by another launch.",
                        f"See `launch status {self.path}`, or stop it first.",
                    )
            yield

    def is_in_use(self) -> bool:
        for lock in self.control.glob("*.lock"):
            try:
                with locked(lock, wait=False):
                    pass
            except BlockingIOError:
                return True
            except OSError:  # someone else's folder, readable only
                return self.status().state in ("starting", "running")
        return False
