"""The refusal of a job that does not fit, with the arithmetic and alternatives that were checked."""

from collections.abc import Callable, Iterator
from typing import Any

from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory
from launcher.plan.fit import Fit
from launcher.plan.reach import fewest_gpus, longest_that_fits
from launcher.plan.search import best_fit, can_fit
from launcher.plan.workload import Workload
from launcher.spec.schema import Spec
from launcher.units import counted, size

Workloads = Callable[[Spec], Workload]
_MOST_ALTERNATIVES = 2
_METHODS = {"full": "full fine-tuning", "lora": "LoRA", "qlora": "QLoRA", "lora_int8": "int8 LoRA"}


def _changes(spec: Spec, fit: Fit) -> Iterator[dict[str, Any]]:
    """What to try, starting with what leaves the result as it is."""
    unpinned = {
        key: "auto"
        for key in (
            "strategy",
            "offload",
            "memory.activation_checkpointing",
            "memory.activation_offload",
            "memory.tiled_mlp",
            "parallel.context",
            "memory.micro_batch_tokens",
            "memory.chunked_loss",
        )
        if spec.get(key) != "auto"
    }
    yield from ({key: "auto"} for key in unpinned)
    if len(unpinned) > 1:
        yield unpinned
    yield from fit.memory.workload.smaller_inputs()
    relaxed = {key: "auto" for key in ("offload",) if key in unpinned}
    if spec.method == "full" and (smaller := spec.train.chosen_optimizer.smaller) and not relaxed:
        yield {"train.optimizer": smaller}
    for method in fit.memory.workload.smaller_methods:
        yield {"method": method, **relaxed}
    if spec.teacher and spec.get("distill.teacher_precision") != "nf4":
        yield {"distill.teacher_precision": "nf4"}


def _alternatives(spec: Spec, inventory: Inventory, workloads: Workloads, failed: Fit) -> Iterator[str]:
    found: set[str] = set()
    for changes in _changes(spec, failed):
        if len(found) >= _MOST_ALTERNATIVES or found & changes.keys():
            continue
        try:
            changed = spec.replace(changes)
            if not can_fit(changed, inventory, workloads(changed)):
                continue
            fit = best_fit(changed, inventory, workloads(changed))
        except Refusal:
            continue
        if fit.fits:
            found.add(next(iter(changes)))
            chosen = {"strategy": fit.layout.preset.name, "offload": fit.layout.offload}
            shown = {key: chosen.get(key, value) for key, value in changes.items()}
            if fit.layout.offload != "none":
                shown["offload"] = fit.layout.offload
            yield f"{' '.join(f'{key}={value}' for key, value in shown.items())} ({size(fit.needs[fit.tightest])})"


def _summed(parts: dict[str, int]) -> str:
    return " + ".join(f"{name} {size(value)}" for name, value in parts.items() if value)


def _savings(fit: Fit) -> Iterator[str]:
    savings, workload = fit.savings, fit.memory.workload
    used = {"checkpointed": savings.checkpointed, "tiled": savings.tiled, "offloaded": savings.offloaded}
    if names := [name for name, is_used in used.items() if is_used]:
        yield f"Activations are already {', '.join(names)}."
    yield from workload.activation_advice()


def shortfall(spec: Spec, inventory: Inventory, fit: Fit) -> list[str]:
    """What does not fit, and why."""
    layout, rank = fit.layout, fit.tightest
    what = f"{_METHODS[spec.method]} with strategy={layout.preset.name}" + (
        f" offload={layout.offload}" if layout.offload != "none" else ""
    )
    what += f" parallel.context={layout.mesh.context}" if layout.mesh.context > 1 else ""
    if fit.fits_devices:
        return [
            f"{what} needs {size(sum(fit.host_parts.values()))} of host RAM on a node, "
            f"which has {size(fit.host_capacity or 0)}.",
            f"That is {_summed(fit.host_parts)}. Out of RAM, the kernel kills whichever process it picks.",
            *(
                ["The devices hold it only with memory.activation_offload, which keeps activations there."]
                if fit.savings.offloaded
                else []
            ),
            *(["Ask sbatch for more with --mem."] if inventory.nodes[0].host else []),
        ]
    parts = {**fit.parts[rank], "headroom": fit.needs[rank] - sum(fit.parts[rank].values())}
    card = inventory.cards[rank] if inventory.cards else None
    place = (
        f"on each GPU, and GPU {card.index} ({card.name}) has" if card else "for each CPU process, and RAM leaves each"
    )
    lines = [
        f"{what} needs {size(fit.needs[rank])} {place} {size(fit.capacities[rank])}.",
        f"That is {_summed(parts)}.",
    ]
    largest = fit.trace.largest
    if "cache" in parts:
        lines.append(
            "That is to sample one rollout. An engine needs the whole model on each device, under any strategy."
        )
    elif largest.source and largest.bytes > max(fit.capacities[rank] / 4, parts["weights"]):
        lines += [
            f"One tensor takes {size(largest.bytes)}: {largest.dtype} of shape {largest.shape}, "
            f"made at {largest.source}.",
            "Sharding splits weights, not activations, so more GPUs or other wrapping will not help.",
            "Avoid building it (for a mask: is_causal=True, or attention over blocks), or use smaller examples.",
            *(["That is with memory.activation_offload, which is not enough."] if fit.savings.offloaded else []),
        ]
    elif parts["activations"] + parts["logits"] > fit.needs[rank] / 2:
        lines += ["Most of it grows with the tokens in one pass, and sharding does not split that.", *_savings(fit)]
    elif layout.preset.shards == "nothing" and layout.mesh.replicate > 1:
        lines.append("DDP keeps a whole copy of the weights, gradients and optimizer state on every device.")
    elif layout.preset.zero_stage and not layout.preset.shards_weights:
        lines.append(f"ZeRO-{layout.preset.zero_stage} keeps a whole copy of the weights on every device.")
    return lines


def _reach(spec: Spec, inventory: Inventory, workload: Workload) -> Iterator[str]:
    if length := longest_that_fits(spec, inventory, workload):
        yield f"The longest that fits here is data.max_length={length}."
    if grown := fewest_gpus(spec, inventory, workload):
        nodes = f" on {len(grown.nodes)} nodes" if len(grown.nodes) > 1 else ""
        yield f"For the length that you asked for, it needs {counted(grown.world_size, 'GPU')} of this kind{nodes}."
    elif length and inventory.cards:
        yield "More GPUs would not hold this length."


def refusal(spec: Spec, inventory: Inventory, workloads: Workloads, fit: Fit) -> Refusal:
    workload, found = fit.memory.workload, list(_alternatives(spec, inventory, workloads, fit))
    advice = (
        f"Fits: {', or '.join(found)}." if found else "No other strategy, offload or method that was tried fits either."
    )
    reach = _reach(spec, inventory, workload) if workload.sequences else ()
    reasons = *shortfall(spec, inventory, fit), *workload.warnings
    return Refusal(*reasons, advice, *reach, "To try it anyway: memory.must_fit=false.")
