"""A way to spread training over devices, and the ways that cannot work."""

import importlib.util
from dataclasses import dataclass
from importlib import metadata

from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory
from launcher.plan.schema import shards_weights, zero_stage
from launcher.spec.schema import Offload, Precision, Spec, Strategy
from launcher.units import counted

# Trained in bf16, with activations beyond fp16's range.
OVERFLOW_FP16 = ("gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "gpt_oss")


@dataclass(frozen=True)
class Layout:
    strategy: Strategy
    offload: Offload
    precision: Precision
    world_size: int
    shard_size: int

    @property
    def zero_stage(self) -> int:
        return zero_stage(self.strategy)

    @property
    def computes_on_masters(self) -> bool:
        """Whether the forward pass sees the fp32 masters, and casts them as it goes."""
        return self.strategy in ("single", "ddp") and self.precision in ("bf16", "fp16")


def choose_precision(spec: Spec, inventory: Inventory, model_type: str | None) -> tuple[Precision, str]:
    weakest = min(inventory.cards, key=lambda card: card.capability, default=None)
    lacks_bf16 = weakest is not None and weakest.capability < (8, 0)
    overflows = model_type in OVERFLOW_FP16
    if spec.precision == "auto":
        if weakest is None:
            return "fp32", "most CPUs are fastest in it"
        if not lacks_bf16:
            return "bf16", "every card has bf16"
        if overflows:
            return "fp32", f"the {weakest.name} has no bf16, and {model_type} overflows fp16"
        return "fp16", f"the {weakest.name} has no bf16; the loss is scaled"
    if weakest and lacks_bf16 and spec.precision.startswith("bf16"):
        raise Refusal(
            f"precision={spec.precision} needs compute capability 8.0, "
            f"and the {weakest.name} has {weakest.capability[0]}.{weakest.capability[1]}.",
            "torch would emulate it, many times slower.",
            f"Use precision={'fp32' if overflows else 'fp16'}.",
        )
    if spec.precision == "fp16" and overflows:
        raise Refusal(
            f"{model_type} overflows fp16 in the forward pass, where loss scaling cannot help.",
            f"Use precision={'fp32' if lacks_bf16 else 'bf16'}.",
        )
    return spec.precision, "as asked"


def fsdp_shards_bytes() -> bool:
    return tuple(map(int, metadata.version("torch").split(".")[:2])) >= (2, 13)


def _hybrid_group(inventory: Inventory) -> int | None:
    """A node, or on one node its largest part."""
    sizes, world = {node.ranks for node in inventory.nodes}, inventory.world_size
    if len(sizes) > 1:
        return None
    if len(inventory.nodes) > 1 and min(sizes) > 1:
        return min(sizes)
    return next((size for size in range(world // 2, 1, -1) if world % size == 0), None)


def _obstacle(strategy: Strategy, offload: Offload, spec: Spec, inventory: Inventory) -> Refusal | None:
    world, stage = inventory.world_size, zero_stage(strategy)
    if strategy == "single" and world > 1:
        return Refusal(
            f"strategy=single would leave {world - 1} of {world} devices idle.", "Use strategy=ddp, or hardware=1gpu."
        )
    if strategy in ("ddp", "fsdp") and world == 1 and (strategy, offload) != ("fsdp", "all"):
        return Refusal(
            f"strategy={strategy} shares work between devices, and there is one.",
            "Use strategy=single, or hardware=2gpu.",
        )
    if strategy == "hsdp" and _hybrid_group(inventory) is None:
        return Refusal(
            "strategy=hsdp needs two or more equal groups of two or more devices, "
            f"which {counted(world, 'device')} here do not make.",
            "Use strategy=fsdp.",
        )
    if offload == "optimizer" and not stage:
        why = (
            "FSDP offloads everything or nothing"
            if shards_weights(strategy)
            else f"{strategy} keeps its optimizer beside the weights"
        )
        return Refusal(
            f"offload=optimizer does not work with strategy={strategy}: {why}.", "Use strategy=zero2, or strategy=auto."
        )
    if offload == "all" and not shards_weights(strategy):
        return Refusal(
            f"offload=all does not work with strategy={strategy}, which keeps the whole weights on each device.",
            "Use strategy=zero3 or fsdp, or offload=optimizer with strategy=zero2.",
        )
    if offload != "none" and spec.train.optimizer != "adamw":
        return Refusal(
            f"train.optimizer={spec.train.optimizer} steps on the device, "
            f"and offload={offload} moves the optimizer off it.",
            "Use train.optimizer=adamw, or offload=none.",
        )
    in_16_bits = inventory.device_type == "cuda" and spec.precision != "fp32"
    if (
        strategy in ("fsdp", "hsdp")
        and spec.method in ("qlora", "lora_int8")
        and in_16_bits
        and not fsdp_shards_bytes()
    ):
        return Refusal(
            f"before torch 2.13, {strategy} would gather quantised weights as 16-bit floats, and corrupt some.",
            "Use strategy=zero3, or upgrade torch.",
        )
    if stage and spec.precision == "bf16_pure":
        return Refusal(
            f"{strategy} keeps fp32 masters, and precision=bf16_pure has none.", "Use precision=bf16, or strategy=fsdp."
        )
    return None


def candidate_layouts(spec: Spec, inventory: Inventory, precision: Precision) -> list[Layout]:
    """Those that the spec allows, fastest first: replicate, shard inside a node, shard everywhere, offload."""
    world = inventory.world_size
    order: list[tuple[Strategy, Offload]] = [("single" if world == 1 else "ddp", "none")]
    if len(inventory.nodes) > 1 and inventory.nodes[0].ranks > 1:
        order.append(("hsdp", "none"))
    order.append(("fsdp", "none"))
    if world > 1 and _obstacle("fsdp", "none", spec, inventory):
        order.append(("zero3", "none"))
    order += [("zero2", "optimizer"), ("zero3", "optimizer"), ("zero3", "all"), ("fsdp", "all")]
    if spec.strategy != "auto":
        order = [(spec.strategy, "none"), (spec.strategy, "optimizer"), (spec.strategy, "all")]
    # On a CPU, host RAM is the device's memory, so offloading frees nothing.
    wanted = "none" if spec.offload == "auto" and inventory.device_type == "cpu" else spec.offload
    order = [(strategy, offload) for strategy, offload in order if wanted in ("auto", offload)]
    obstacles = [_obstacle(strategy, offload, spec, inventory) for strategy, offload in order]
    if all(obstacles):
        raise next(filter(None, obstacles))
    return [
        Layout(strategy, offload, precision, world, _shard_size(strategy, inventory))
        for (strategy, offload), obstacle in zip(order, obstacles, strict=True)
        if obstacle is None
    ]


def check_early(spec: Spec, inventory: Inventory) -> None:
    """The refusals that need neither model nor data."""
    packages = {name: f"trackers={name}" for name in spec.trackers} | (
        {"liger_kernel": "speed.liger"} if spec.speed.liger else {}
    )
    if spec.speed.liger and (inventory.device_type != "cuda" or spec.task.target):
        raise Refusal("speed.liger works only for the built-in task, on CUDA.", "Remove it.")
    for package, key in packages.items():
        if importlib.util.find_spec(package) is None:
            raise Refusal(
                f"{key} needs a package that is not installed.", f"Run: pip install {package.replace('_', '-')}"
            )
    candidate_layouts(spec, inventory, choose_precision(spec, inventory, None)[0])


def _shard_size(strategy: Strategy, inventory: Inventory) -> int:
    if strategy == "hsdp":
        return _hybrid_group(inventory) or 1
    return inventory.world_size if shards_weights(strategy) else 1
