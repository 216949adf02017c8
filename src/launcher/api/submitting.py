"""Planning on a login node, and sending the job to the scheduler."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from launcher.api.display import Display
from launcher.api.planning import plan_only, resolved, write_run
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
from launcher.tasks.earlier_runs import with_stand_ins

_CHECKED_ROWS = 200


def cluster_inventory(spec: Spec) -> Inventory:
    """The compute nodes, of which the login node's own cards and RAM say nothing."""
    scheduler_of(spec.hardware).require(spec.hardware)
    inventory = take_inventory(spec.hardware, to_run_here=False, elsewhere=True)
    check_torch(inventory.cards)
    return inventory


def _fetch(spec: Spec, display: Display, has_stand_ins: bool) -> tuple[Spec, DataFacts | None]:
    """Download all that the job needs, and try the first rows. The rest is tokenised in the job."""
    kind = kind_of(spec := resolved(spec, display))
    sample = {
        "data.limit": min(spec.data.limit or _CHECKED_ROWS, _CHECKED_ROWS),
        "eval.size": "auto",
        "checkpoint.keep_best": False,
    }
    prepared = kind.prepare(spec if kind.streams(spec) else spec.replace(sample))  # a stream reads only those
    # What the first rows say of the labels need not hold for all.
    spec = kind.with_data(spec, prepared).replace({"classify.problem": spec.get("classify.problem")})
    for notice in prepared.facts.notices if prepared else ():
        display.warn(f"In the data's first rows: {notice}")
    if has_stand_ins:
        kind.fetch_ahead(spec, prepared)
    for warning in () if has_stand_ins else kind.fetch(spec, prepared):
        display.warn(warning)
    return spec, prepared.facts if prepared else None


def _likely_seconds(plan: Plan, spec: Spec, sample: DataFacts | None) -> float | None:
    """The plan takes every example to be as long as it may be. The first rows say how long they really are."""
    if sample is None or not plan.tokens_per_second:
        return plan.total_seconds
    train = spec.train
    if steps := train.steps:
        tokens = steps * (train.global_batch_tokens or (train.global_batch_size or 0) * sample.tokens / sample.examples)
        return tokens / plan.tokens_per_second
    counts = [count_rows(spec, source) or 0 for source in spec.data.entries]
    if not all(counts):
        return None
    times_the_sample = sum(counts) / sum(min(count, _CHECKED_ROWS) for count in counts)
    return sample.tokens * times_the_sample * (train.epochs or 1) / plan.tokens_per_second


def with_time_limit(plan: Plan, covered: Sequence[Plan]) -> Plan:
    """For a job that runs all of those."""
    times, hardware = [each.total_seconds for each in covered], plan.spec.hardware
    seconds = None if None in times else sum(filter(None, times))
    limit, told = scheduler_of(hardware).time_limit(hardware, seconds, max(each.time_factor for each in covered))
    return plan.model_copy(update={"time_limit": limit, "reasons": plan.reasons | {"time_limit": told}})


def job_plan(spec: Spec, display: Display, waits: bool = False, has_stand_ins: bool = False) -> Plan:
    """With `waits`, it may name a run that has not finished."""
    if spec.output_dir:
        check_unused(Path(spec.output_dir))
    scheduler_of(spec.hardware).check_path(Path(spec.output_dir or spec.hardware.runs_dir))
    standing_in = with_stand_ins(spec) if waits else spec
    has_stand_ins |= standing_in != spec
    plan = plan_only(standing_in, cluster_inventory(spec))
    check_disk(plan, Path(spec.output_dir or spec.hardware.runs_dir))
    fetched, sample = _fetch(standing_in, display, has_stand_ins)
    seconds = _likely_seconds(plan, spec, sample)
    plan = plan.model_copy(update={"spec": spec if has_stand_ins else fetched, "data": None, "total_seconds": seconds})
    return with_time_limit(plan, [plan])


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
