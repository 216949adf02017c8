"""Planning on a login node, and sending the job to the scheduler."""

import shlex
import shutil
from pathlib import Path
from typing import Any

from launcher.api.display import Display
from launcher.api.planning import plan_only, write_run
from launcher.data.count import count_rows
from launcher.data.schema import DataFacts
from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory, take_inventory
from launcher.plan.readiness import check_torch
from launcher.plan.schema import Plan
from launcher.run.create import check_disk, check_unused, new_folder
from launcher.run.folder import RunFolder
from launcher.run.summary import job_state
from launcher.schedulers import scheduler_of
from launcher.spec.schema import Spec
from launcher.tasks import kind_of

_CHECKED_ROWS = 200


def cluster_inventory(spec: Spec) -> Inventory:
    """The compute nodes, of which the login node's own cards and RAM say nothing."""
    scheduler_of(spec.hardware).require(spec.hardware)
    inventory = take_inventory(spec.hardware, to_run_here=False, elsewhere=True)
    check_torch(inventory.cards)
    return inventory


def _stand_ins(spec: Spec, before: RunFolder | None) -> dict[str, Any]:
    """Where the spec reads the result of a run that has not finished, what that run started from has the same shape."""
    if before is None or before.model.is_dir():
        return {}
    earlier, result = before.plan().spec, (str(before.path), str(before.model))
    changes: dict[str, Any] = {}
    if spec.model.name in result or spec.model.adapter in result:
        changes["model"] = earlier.model.model_dump()
    if spec.model.adapter in result:
        changes["lora"] = earlier.lora.model_dump()
    return changes | {key: earlier.model.name for key in ("reference", "teacher") if spec.get(key) in result}


def _fetch(spec: Spec, display: Display) -> tuple[Spec, DataFacts | None]:
    """Download all that the job needs, and try the first rows. The rest is tokenised in the job."""
    kind = kind_of(spec)
    spec = kind.resolve(spec, fetch=True)
    sample = {
        "data.limit": min(spec.data.limit or _CHECKED_ROWS, _CHECKED_ROWS),
        "eval.size": "auto",
        "checkpoint.keep_best": False,
    }
    prepared = kind.prepare(spec.replace(sample))
    spec = kind.with_data(spec, prepared)
    for notice in prepared.facts.notices if prepared else ():
        display.warn(f"In the data's first rows: {notice}")
    for warning in kind.fetch(spec, prepared):
        display.warn(warning)
    return spec, prepared.facts if prepared else None


def _likely_seconds(plan: Plan, spec: Spec, sample: DataFacts | None) -> float | None:
    """The plan takes every example to be as long as it may be. The first rows say how long they really are."""
    if sample is None or not plan.tokens_per_second:
        return plan.total_seconds
    train = spec.train
    if train.steps:
        tokens = train.steps * (
            train.global_batch_tokens or (train.global_batch_size or 0) * sample.tokens / sample.examples
        )
        return tokens / plan.tokens_per_second
    counts = [count_rows(spec, source) or 0 for source in spec.data.entries]
    if not all(counts):
        return None
    times_the_sample = sum(counts) / sum(min(count, _CHECKED_ROWS) for count in counts)
    return sample.tokens * times_the_sample * (train.epochs or 1) / plan.tokens_per_second


def job_plan(spec: Spec, before: RunFolder | None, display: Display) -> Plan:
    if spec.output_dir:
        check_unused(Path(spec.output_dir))
    scheduler = scheduler_of(spec.hardware)
    scheduler.check_path(Path(spec.output_dir or spec.hardware.runs_dir))
    stand_ins = _stand_ins(spec, before)
    plan = plan_only(spec.replace(stand_ins), cluster_inventory(spec))
    check_disk(plan, Path(spec.output_dir or spec.hardware.runs_dir))
    fetched, sample = _fetch(spec.replace(stand_ins), display)
    seconds = _likely_seconds(plan, spec, sample)
    limit, told = scheduler.time_limit(spec.hardware, seconds, plan.time_factor)
    changes = {"total_seconds": seconds, "time_limit": limit, "reasons": plan.reasons | {"time_limit": told}}
    return plan.model_copy(update={"spec": spec if stand_ins else fetched, "data": None, **changes})


def send(folder: RunFolder, before: RunFolder | None, display: Display) -> None:
    plan = folder.plan()
    scheduler = scheduler_of(plan.spec.hardware)
    expected_start = scheduler.check_job(folder.path)
    waits_for = before.status().job if before and before.status().state != "finished" else None
    folder.set_status(state="queued", job=None, after=before and str(before.path))
    submitted = scheduler.submit(folder.path, waits_for)
    if folder.status().job is None:  # unless the job has begun already
        folder.set_status(job=submitted.job)
    when = f"; {expected_start}" if expected_start else ""
    if waits_for:
        when = f", to start after job {waits_for}"
    display.say(f"\nSubmitted job {submitted.job}{when}.")
    if told := plan.reasons.get("time_limit"):
        display.say(told)
    display.say(f"Log: {submitted.log}")
    display.say(f"Follow it with: launch status {shlex.quote(str(folder.path))}")


def submit(plan: Plan, name: str, before: RunFolder | None, display: Display) -> RunFolder:
    folder = new_folder(plan.spec, name)
    check_unused(folder.path)
    try:
        write_run(folder, plan, with_job_script=True)
        send(folder, before, display)
    except Refusal:
        shutil.rmtree(folder.path)  # it holds only what was just generated
        raise
    return folder


def predecessor(name: str | None) -> RunFolder | None:
    before = RunFolder.existing(name) if name else None
    if before and before.status().state != "finished" and not job_state(before):
        raise Refusal(
            f"{before.path} has not finished and has no job in the queue, so nothing would ever start.",
            "Resume it first.",
        )
    return before
