"""How a run is doing, from its folder."""

import json
import re
import shlex
import socket
from itertools import islice
from typing import Any

from pydantic import BaseModel

from launcher.run.failure import diagnose
from launcher.run.folder import RunFolder
from launcher.run.journal import Tail, count_true, newest_first
from launcher.run.liveness import is_suspended
from launcher.run.progress import RECENT_STEPS, Pace, read_lines
from launcher.run.records import read_records
from launcher.schedulers import scheduler_of
from launcher.schedulers.base import JobState
from launcher.units import counted


class Summary(BaseModel):
    """What `launch status` shows, and `Run.status` returns."""

    path: str
    state: str
    job: str | None = None
    model: str
    method: str
    objective: str = ""
    began: float | None = None
    """In seconds since 1970."""
    strategy: str
    devices: str
    step: int
    steps: int | None
    loss: float | None
    eval_loss: float | None
    eval_step: int | None
    reward: float | None = None
    """In RL, whose losses are then left out."""
    eval_reward: float | None = None
    skipped_steps: int
    progress: str | None
    memory: tuple[int, int, str] | None
    """The highest rank's predicted and measured peak, and what was measured."""
    speed: tuple[float | None, float] | None = None
    """Tokens a second, predicted and measured."""
    failure: str | None
    place: str | None = None
    """Where the run folder is, for a job that shares no files with this machine."""
    suspended: tuple[int, ...] = ()
    """The process ids of workers on this machine that are suspended."""

    @property
    def outcomes(self) -> list[str]:
        """For a table's two columns of losses: those, or the rewards that stand in for them."""
        if self.reward is not None:
            return ["" if each is None else f"reward {each:.4f}" for each in (self.reward, self.eval_reward)]
        return ["" if each is None else f"{each:.4f}" for each in (self.loss, self.eval_loss)]


def _memory(folder: RunFolder) -> tuple[int, int, str] | None:
    if not folder.memory_file.is_file():
        return None
    highest = max(
        json.loads(folder.memory_file.read_text(encoding="utf-8"))["ranks"], key=lambda rank: rank["measured_bytes"]
    )
    return highest["predicted_bytes"], highest["measured_bytes"], highest["measured"]


def _speed(folder: RunFolder) -> tuple[float | None, float] | None:
    if not folder.speed_file.is_file():
        return None
    record = json.loads(folder.speed_file.read_bytes())
    return record["predicted"]["tokens_per_second"], record["measured"]["tokens_per_second"]


def _began(folder: RunFolder) -> float:
    """Or when it was planned, if it has not."""
    first: dict[str, Any] = next(iter(Tail(folder.events_file).read()), {})
    return float(first.get("time") or folder.plan_file.stat().st_mtime)


def _suspended(folder: RunFolder) -> tuple[int, ...]:
    here = [record.pid for record in read_records(folder) if record.host == socket.gethostname()]
    return tuple(filter(is_suspended, here))


def job_state(folder: RunFolder) -> JobState | None:
    """None unless the run has a job that has not ended."""
    return scheduler_of(folder.plan().spec.hardware).state(folder.status().job)


def _from_afar(folder: RunFolder, summary: Summary) -> Summary:
    """An ending is noted here, since the scheduler forgets its jobs."""
    plan, status = folder.plan(), folder.status()
    scheduler = scheduler_of(plan.spec.hardware)
    found: dict[str, Any] = {"place": scheduler.place_of(plan, folder.path)}
    if report := status.job and scheduler.report(status.job):
        has_ended, here = report.state not in ("queued", "running"), f"launch resume {shlex.quote(str(folder.path))}"
        failure = re.sub(r"launch resume /\S+", lambda _: here, report.text) if report.state == "failed" else None
        found |= {
            "state": report.state,
            "failure": failure,
            "job": f"{status.job}: {'ended' if has_ended else report.text}",
        }
        found |= read_lines(report.log)
        if has_ended and status.state != report.state:
            folder.set_status(state=report.state, failure=failure)
    elif status.state == "queued":
        found |= {
            "state": "failed",
            "failure": f"job {status.job} has been deleted. `launch resume` goes on from its last checkpoint.",
        }
    return summary.model_copy(update=found)


def summarise(folder: RunFolder) -> Summary:
    if scheduler_of(folder.plan().spec.hardware).shares_files:
        return _from_folder(folder, has_workers=True)
    return _from_afar(folder, _from_folder(folder, has_workers=False))


def _from_folder(folder: RunFolder, has_workers: bool) -> Summary:
    plan, status = folder.plan(), folder.status()
    lines = list(islice(newest_first(folder.metrics_file), RECENT_STEPS))[::-1]
    state, failure = status.state, status.failure
    job = job_state(folder) if has_workers else None
    if job and not job.is_running:
        state = "queued"
    elif has_workers and not job and not folder.is_in_use():
        # The job may have ended, and written its last status, since that was read.
        status = folder.status()
        state, failure = status.state, status.failure
        if state in ("starting", "running"):  # nothing was left to write its end
            state, failure = "failed", diagnose(folder, folder.logs / "torchrun.log").text(folder)
        elif state == "queued":
            state, failure = "failed", f"job {status.job} ended before it began to train. Any log is in {folder.logs}"
    steps = status.steps or (plan.data and plan.data.steps) or plan.spec.train.steps
    pace = Pace(steps or 0)
    for line in lines:
        pace.add(line)
    evaluated: dict[str, Any] = next(newest_first(folder.metrics_file, "eval_loss"), {})
    last, by_reward = lines[-1] if lines else {}, plan.spec.chosen_objective.is_judged_by_reward
    return Summary(
        path=str(folder.path),
        state=state,
        job=status.job and f"{status.job}: {job.text if job else 'ended'}",
        model=plan.model.name,
        method=plan.spec.method,
        objective=plan.spec.objective if plan.spec.model.name else plan.spec.task.class_name,
        began=_began(folder),
        strategy=plan.strategy,
        devices=counted(plan.world_size, "GPU" if plan.device_type == "cuda" else "CPU process"),
        step=lines[-1]["step"] if lines else 0,
        steps=steps,
        loss=None if by_reward else last.get("loss"),
        eval_loss=None if by_reward else evaluated.get("eval_loss"),
        reward=last.get("reward") if by_reward else None,
        eval_reward=evaluated.get("eval_reward") if by_reward else None,
        eval_step=evaluated.get("step"),
        skipped_steps=count_true(folder.metrics_file, "skipped") if lines and "skipped" in lines[-1] else 0,
        progress=f"step {lines[-1]['step']}/{steps}  {pace.summary()}" if lines else None,
        memory=_memory(folder),
        speed=_speed(folder),
        failure=failure,
        suspended=_suspended(folder) if state in ("starting", "running") else (),
    )
