"""From a Spec to a plan: with nothing fetched, with everything at hand, or for a run that goes on."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from launcher.api.display import Display
from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory, take_inventory
from launcher.hardware.network import check_interface
from launcher.plan.layout import check_early
from launcher.plan.readiness import check_torch
from launcher.plan.schema import Plan
from launcher.run.checkpoints import newest_complete
from launcher.run.create import check_disk, check_unused, write_plan
from launcher.run.folder import RunFolder
from launcher.run.results import with_result_warnings
from launcher.run.resume import check_checkpoint
from launcher.run.schedule import describe_extension
from launcher.run.store import check_library
from launcher.schedulers import scheduler_of
from launcher.spec.schema import Spec
from launcher.tasks import kind_of
from launcher.tasks.earlier_runs import with_results, with_stand_ins

if TYPE_CHECKING:
    from launcher.data.facts import PreparedData


def inventory_here(spec: Spec) -> Inventory:
    """The devices to train on now. Whatever is refused here is refused before torch is imported."""
    if not scheduler_of(spec.hardware).shares_files:
        raise Refusal("the hardware is a cluster's, and this command trains on this machine.", "Use `launch submit`.")
    if (nodes := spec.hardware.node_count) > 1:
        raise Refusal(
            f"the {'allocation' if spec.hardware.nodes == 'auto' else 'hardware'} has {nodes} nodes, "
            "and this command starts processes on one.",
            "With Slurm, use `launch submit`, or `sbatch scripts/slurm/multinode.sh`.",
            "Without, write the files with `launch plan --out RUN`, and run `bash RUN/torchrun.sh HEAD_ADDRESS` "
            "on each node.",
        )
    inventory = take_inventory(spec.hardware, to_run_here=True)
    check_early(spec, inventory)
    check_interface(spec.hardware.network_interface)
    return inventory


def resolved(spec: Spec, display: Display, fetch: bool = True, has_begun: bool = False) -> Spec:
    """With all that the models' own files decide. Only then is its kind of task known."""
    if spec.model.name:
        from launcher.models.family import with_family

        spec = with_results(spec, display.say, has_begun)
        spec = spec if has_begun else with_family(spec)
    return kind_of(spec).resolve(spec, fetch, has_begun)


def plan_only(spec: Spec, inventory: Inventory | None = None) -> Plan:
    """Needs no GPU or weights, and only such data as is at hand and decides the plan."""
    inventory = inventory or take_inventory(spec.hardware, to_run_here=False)
    check_early(spec, inventory)
    from launcher.plan.planner import make_plan

    spec = resolved(with_stand_ins(spec, for_unmerged=True), Display(), fetch=False)
    spec, prepared = kind_of(spec).look_at_data(spec)
    return with_result_warnings(make_plan(spec, inventory, kind_of(spec).facts(spec, prepared)))


def _with_data(
    spec: Spec, inventory: Inventory, display: Display, begun: Plan | None, allow_changes: bool
) -> tuple[Plan, PreparedData | None]:
    if inventory.at_hand:
        check_torch(inventory.cards)
    from launcher.plan.planner import make_plan

    kind = kind_of(spec := resolved(spec, display, has_begun=bool(begun)))
    with display.tokenising() as progress:
        prepared = kind.prepare(spec, progress, begun, allow_changes)
    spec = kind.with_data(spec, prepared, begun)
    return make_plan(spec, inventory, kind.facts(spec, prepared)), prepared


def prepared_plan(
    spec: Spec, inventory: Inventory, display: Display, begun: Plan | None = None, allow_changes: bool = False
) -> Plan:
    """Tokenise, plan, and only then fetch the weights. `begun` is for a resumed run."""
    if spec.checkpoint.copy_to:
        check_library(spec.checkpoint.copy_to)
    plan, prepared = _with_data(spec, inventory, display, begun, allow_changes)
    warnings = kind_of(plan.spec).fetch(plan.spec, prepared, has_begun=bool(begun))
    return with_result_warnings(plan.model_copy(update={"warnings": (*plan.warnings, *warnings)}))


def plan_ahead(spec: Spec, inventory: Inventory, display: Display) -> Plan:
    """The same for a spec that has stand-ins."""
    check_early(spec, inventory)
    plan, prepared = _with_data(spec, inventory, display, None, False)
    kind_of(plan.spec).fetch_ahead(plan.spec, prepared)
    return plan


def inventory_for_new_run(spec: Spec) -> Inventory:
    if spec.output_dir:
        check_unused(Path(spec.output_dir))
    return inventory_here(spec)


def plan_to_train_here(spec: Spec, display: Display, inventory: Inventory | None = None) -> Plan:
    plan = prepared_plan(spec, inventory or inventory_for_new_run(spec), display)
    check_disk(plan, Path(spec.output_dir or spec.hardware.runs_dir))
    return plan


def write_run(folder: RunFolder, plan: Plan, with_job_script: bool = False) -> None:
    kind_of(plan.spec).save_code(folder, plan.spec)
    write_plan(folder, plan, with_job_script)


def plan_to_go_on(
    folder: RunFolder, old: Plan, spec: Spec, inventory: Inventory, allow_changes: bool, display: Display
) -> tuple[Plan, list[str]]:
    saved = newest_complete(folder)
    # A run keeps its precision where the new cards allow it, and not the one that `auto` would pick for them.
    keeps = (
        saved
        and spec.precision == "auto"
        and (old.precision in ("fp32", "fp16") or all(card.capability >= (8, 0) for card in inventory.cards))
    )
    plan = prepared_plan(
        spec.replace({"precision": old.precision}) if keeps else spec,
        inventory,
        display,
        old if saved else None,
        allow_changes,
    )
    if keeps:
        reasons = plan.reasons | {"precision": "as the run began"}
        plan = plan.model_copy(update={"spec": plan.spec.replace({"precision": "auto"}), "reasons": reasons})
    plan = plan.model_copy(
        update={"run_id": old.run_id, "working_dir": old.working_dir, "changes_allowed_at": old.changes_allowed_at}
    )
    check_disk(plan, folder.path)
    if saved is None or plan.data is None:
        return plan, []
    task = kind_of(plan.spec).task(folder, plan, as_saved=False)
    allowed = allow_changes or saved.step <= old.changes_allowed_at
    changes = check_checkpoint(plan, saved.manifest(), task.fingerprint(), allowed, old.data)
    notes = [f"Going on although {change}." for change in changes]
    if plan.data.steps < saved.step:
        raise Refusal(
            f"the run is at step {saved.step}, beyond the {plan.data.steps} steps asked for.",
            "`launch export --checkpoint` takes an earlier one.",
        )
    if (before := folder.status().steps) and before != plan.data.steps:
        notes.append(describe_extension(old.spec.train, spec.train, saved.step, before, plan.data.steps))
    return plan.model_copy(update={"changes_allowed_at": saved.step} if changes else {}), notes
