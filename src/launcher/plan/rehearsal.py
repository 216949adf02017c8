"""A plan's strategy, method and precision, staged on CPU processes with a shrunken model."""

from pathlib import Path
from typing import Any

from launcher.plan.schema import Plan
from launcher.spec.schema import Spec

_STEPS, _BATCH = 3, 4


def stage(plan: Plan, folder: Path, changes: dict[str, Any], notes: list[str]) -> tuple[Spec, list[str]]:
    """The spec to rehearse with, and what was shrunk or replaced for it, beginning with the task's own stand-ins."""
    spec, ranks = plan.spec, 4 if plan.mesh.is_hybrid else min(plan.world_size, 2)
    notes.append(
        f"{_STEPS} steps of {_BATCH} examples run on {ranks} CPU {'processes' if ranks > 1 else 'process'} instead of "
        f"{plan.world_size} "
        f"{plan.device_type.upper()} {'ranks' if plan.world_size > 1 else 'rank'}: {plan.strategy}, {spec.method}, "
        f"{plan.precision}, offload {plan.offload}."
    )
    if spec.trackers:
        notes.append(f"Nothing is sent to {' or '.join(spec.trackers)}.")
    changes |= {
        "output_dir": str(folder / "run"),
        "hardware": {"device_type": "cpu", "devices_per_node": ranks, "cache_dir": str(folder / "cache")},
        "trackers": (),
        "strategy": plan.strategy,
        "precision": plan.precision,
        "offload": plan.offload,
        "memory.activation_checkpointing": plan.checkpointed_blocks > 0,
        "memory.activation_offload": plan.offloaded_blocks > 0,
        "memory.tiled_mlp": plan.tiled_mlp,
        "speed.fused": spec.speed.fused and "auto",  # the CPU's kernels would say nothing of a card's
        "parallel.context": min(plan.context_size, 2),
        "parallel.expert": min(plan.expert_size, 2),
        "checkpoint": {"every": "2steps"},
        **{
            "train.steps": _STEPS,
            "train.epochs": None,
            "train.global_batch_size": _BATCH,
            "train.global_batch_tokens": None,
        },
    }
    return spec.replace(changes), notes
