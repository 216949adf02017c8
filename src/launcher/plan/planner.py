"""From a Spec and an Inventory to the Plan."""

import uuid
from pathlib import Path
from typing import Any

from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory
from launcher.plan import fp8, search
from launcher.plan.environment import worker_environment, worker_threads
from launcher.plan.fit import Fit
from launcher.plan.forecast import forecast
from launcher.plan.layout import check_early, choose_precision
from launcher.plan.readiness import shared_memory_warnings
from launcher.plan.reasons import assumed, explain, variations, warnings_for
from launcher.plan.refusal import refusal, shortfall
from launcher.plan.schema import Plan, RankPlan
from launcher.plan.workload import Facts, Workload
from launcher.spec.schema import Spec


def make_plan(spec: Spec, inventory: Inventory, facts: Facts) -> Plan:
    """It reads no file and asks no hub."""
    check_early(spec, inventory)
    precision, precision_reason = choose_precision(spec, inventory, facts.model_type)
    made: dict[tuple[Any, ...], Workload] = {}

    def workloads(spec: Spec) -> Workload:
        key = (spec.method, spec.memory.chunked_loss, spec.data.max_image_tokens, spec.speed.fp8, spec.model.as_stored)
        if key not in made:
            made[key] = facts.workload(spec, precision)
        return made[key]

    workload = workloads(spec)
    fp8.check(spec, inventory, precision, workload)
    fit = search.best_fit(spec, inventory, workload)
    warnings = [*inventory.warnings, *shared_memory_warnings(spec, inventory)]
    warnings += workload.gpu_warnings if inventory.device_type == "cuda" else []
    if fit.fits_devices and not fit.fits_host and (fewer := _with_fewer_ranks(spec, inventory, workload)):
        warnings.append(f"Only {fewer[0].world_size} of the GPUs are used: {shortfall(spec, inventory, fit)[0]}")
        inventory, fit = fewer
    if not fit.fits:
        if spec.memory.must_fit:
            raise refusal(spec, inventory, workloads, fit)
        warnings.append(f"Predicted not to fit: {shortfall(spec, inventory, fit)[0]}")
    _check_partition(spec, fit)

    of_fp8 = {"fp8": "as asked"} if spec.speed.fp8 else {}
    if inventory.cards and not (of_fp8 or fp8.obstacle(spec, inventory, precision, workload)):
        of_fp8 = fp8.gain(spec, inventory, fit, workloads(spec.replace({"speed.fp8": True})))
    layout = fit.layout
    return Plan(
        run_id=uuid.uuid4().hex[:12],
        working_dir=str(Path.cwd()),
        world_size=inventory.world_size,
        ranks_per_node=tuple(node.ranks for node in inventory.nodes),
        hosts=tuple(node.host for node in inventory.nodes if node.host),
        device_type=inventory.device_type,
        strategy=layout.preset.name,
        shard_size=layout.mesh.shard,
        context_size=layout.mesh.context,
        expert_size=layout.mesh.expert,
        precision=precision,
        kept_format=workload.kept_format,
        offload=layout.offload,
        packing=workload.packing,
        chunked_loss=workload.chunked_loss,
        flash_attention=fit.traced.flash,
        fused=fit.traced.fused,
        one_pass=fit.one_pass,
        checkpointed_blocks=fit.savings.checkpointed,
        offloaded_blocks=fit.savings.offloaded,
        tiled_mlp=fit.savings.tiled,
        threads=worker_threads(spec, inventory),
        ranks=_ranks(spec, inventory, fit),
        host_parts=fit.host_parts,
        host_peak_bytes=sum(fit.host_parts.values()),
        host_capacity_bytes=fit.host_capacity,
        disk_bytes=fit.memory.disk(_checkpoints_on_disk(spec), fit.host_capacity),
        checkpoint_bytes=round(fit.memory.checkpoint_bytes),
        least_bytes=search.least_memory(spec, inventory, fit),
        **forecast(spec, inventory, search.step_of(spec, inventory, fit), facts.rows),
        model=workload.facts,
        data=workload.data,
        reasons={"precision": precision_reason, **explain(spec, fit), **of_fp8, **workload.reasons},
        assumptions=(*inventory.assumptions, *facts.assumptions, *workload.assumptions, *assumed(spec, inventory, fit)),
        warnings=(*warnings, *workload.warnings, *warnings_for(spec, inventory, fit)),
        variations=(*variations(spec, fit), *workload.variations),
        environment=worker_environment(spec, inventory),
        spec=spec,
    )


def _checkpoints_on_disk(spec: Spec) -> int:
    """The old ones are removed only once a new one is whole."""
    if spec.checkpoint.every == "never" and not spec.checkpoint.keep_best:
        return 1
    being_copied = 1 if spec.checkpoint.copy_to else 0
    return spec.checkpoint.keep + (1 if spec.checkpoint.keep_best else 0) + being_copied + 1


def _with_fewer_ranks(spec: Spec, inventory: Inventory, workload: Workload) -> tuple[Inventory, Fit] | None:
    """Where the number of GPUs was left open, drop the weakest until the processes fit in host RAM."""
    hardware, node = spec.hardware, inventory.nodes[0]
    if (
        len(inventory.nodes) > 1
        or node.host
        or hardware.devices_per_node != "auto"
        or hardware.gpu_ids
        or hardware.speeds
    ):
        return None
    cards = list(node.cards)
    while len(cards) > 1:
        cards.remove(min(cards, key=lambda card: (card.tflops or 0, card.free_bytes)))
        smaller = inventory.model_copy(
            update={"nodes": (node.model_copy(update={"ranks": len(cards), "cards": tuple(cards)}),)}
        )
        try:
            fit = search.best_fit(spec, smaller, workload)
        except Refusal:  # the pinned strategy needs more devices
            return None
        if fit.fits:
            return smaller, fit
    return None


def _check_partition(spec: Spec, fit: Fit) -> None:
    mesh, largest = fit.layout.mesh, spec.train.chosen_optimizer.largest_tensor
    partition = fit.memory.workload.facts.trainable // mesh.world_size
    if largest and mesh.preset.zero_stage in (1, 2) and partition > largest:
        raise Refusal(
            f"{mesh.preset.name} hands the optimizer one tensor of {partition:,} elements, "
            f"more than {spec.train.optimizer} can index.",
            "Use strategy=fsdp or zero3.",
        )


def _ranks(spec: Spec, inventory: Inventory, fit: Fit) -> tuple[RankPlan, ...]:
    places = [(index, local) for index, node in enumerate(inventory.nodes) for local in range(node.ranks)]
    cards = inventory.cards
    return tuple(
        RankPlan(
            rank=rank,
            node=node,
            local_rank=local,
            device=cards[rank].name if cards else "CPU",
            gpu_index=cards[rank].index if cards else None,
            gpu_uuid=cards[rank].uuid if cards else None,
            share=fit.shares[rank],
            micro_batch_tokens=fit.tokens[rank]
            if spec.memory.micro_batch_tokens == "auto"
            else spec.memory.micro_batch_tokens,
            parts=fit.parts[rank],
            peak_bytes=sum(fit.parts[rank].values()),
            headroom_bytes=fit.needs[rank] - sum(fit.parts[rank].values()),
            capacity_bytes=fit.capacities[rank],
        )
        for rank, (node, local) in enumerate(places)
    )
