"""The layouts with expert parallelism that a job could use."""

from dataclasses import replace

from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory
from launcher.plan.layout import Layout
from launcher.plan.workload import Workload
from launcher.spec.schema import Spec


def _can_split(layout: Layout, ranks: int, workload: Workload) -> bool:
    divides = all(each.num_experts % layout.mesh.shard == 0 for each in workload.expert_layers)
    return layout.preset.uses_fsdp and layout.mesh.shard % ranks == 0 and divides


def with_expert_sizes(layouts: list[Layout], spec: Spec, inventory: Inventory, workload: Workload) -> list[Layout]:
    """`auto` tries a node's devices and all that share one copy, each after the plain layout."""
    asked = spec.parallel.expert
    if asked == 1 or (asked == "auto" and workload.expert_fault):
        return layouts
    if workload.expert_fault:
        raise Refusal(f"parallel.expert={asked} cannot be done: {workload.expert_fault}.", "Use parallel.expert=auto.")
    found = []
    for layout in layouts:
        sizes = [asked] if asked != "auto" else sorted({inventory.nodes[0].ranks, layout.mesh.shard} - {1})
        found += [layout] if asked == "auto" else []
        found += [
            replace(layout, mesh=replace(layout.mesh, expert=size))
            for size in sizes
            if _can_split(layout, size, workload)
        ]
    if not found:
        raise Refusal(
            f"parallel.expert={asked} needs strategy=fsdp or hsdp, over a number of devices that it divides.",
            f"That number must divide the model's {workload.expert_layers[0].num_experts} experts too.",
            "Or use parallel.expert=auto.",
        )
    return found
