"""A way to spread training over devices, and the ways that cannot work."""

import importlib.util
from dataclasses import dataclass
from importlib import metadata

from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory
from launcher.mesh import DDP, FSDP, HSDP, PRESETS, SINGLE, ZERO2, ZERO3, Mesh, Preset
from launcher.spec.schema import Offload, Precision, Spec
from launcher.units import counted

# Trained in bf16, with activations beyond fp16's range.
OVERFLOW_FP16 = ("gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "gpt_oss", "t5", "mt5", "umt5", "longt5")


@dataclass(frozen=True)
class Layout:
    """One candidate that the planner prices: a mesh, with what is offloaded and the precision."""

    mesh: Mesh
    offload: Offload
    precision: Precision

    @property
    def preset(self) -> Preset:
        return self.mesh.preset

    @property
    def computes_on_masters(self) -> bool:
        """Whether the forward pass sees the fp32 masters, and casts them as it goes."""
        return self.preset.shards == "nothing" and self.precision in ("bf16", "fp16")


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


def _obstacle(preset: Preset, offload: Offload, spec: Spec, inventory: Inventory) -> Refusal | None:
    world, stage, strategy = inventory.world_size, preset.zero_stage, preset.name
    if preset.over == "one device" and world > 1:
        return Refusal(
            f"strategy={strategy} would leave {world - 1} of {world} devices idle.",
            "Use strategy=ddp, or hardware=1gpu.",
        )
    streams_weights = preset.shards_weights and offload == "all"
    if preset.engine == "torch" and preset.over == "all devices" and world == 1 and not streams_weights:
        return Refusal(
            f"strategy={strategy} shares work between devices, and there is one.",
            "Use strategy=single, or hardware=2gpu.",
        )
    if preset.over == "groups" and _hybrid_group(inventory) is None:
        return Refusal(
            f"strategy={strategy} needs two or more equal groups of two or more devices, "
            f"which {counted(world, 'device')} here do not make.",
            "Use strategy=fsdp.",
        )
    if offload == "optimizer" and not stage:
        why = (
            "FSDP offloads everything or nothing"
            if preset.shards_weights
            else f"{strategy} keeps its optimizer beside the weights"
        )
        return Refusal(
            f"offload=optimizer does not work with strategy={strategy}: {why}.", "Use strategy=zero2, or strategy=auto."
        )
    if offload == "all" and not preset.shards_weights:
        return Refusal(
            f"offload=all does not work with strategy={strategy}, which keeps the whole weights on each device.",
            "Use strategy=zero3 or fsdp, or offload=optimizer with strategy=zero2.",
        )
    if offload != "none" and not spec.train.chosen_optimizer.can_offload:
        return Refusal(
            f"train.optimizer={spec.train.optimizer} steps on the device, "
            f"and offload={offload} moves the optimizer off it.",
            "Use train.optimizer=adamw, or offload=none.",
        )
    in_16_bits = inventory.device_type == "cuda" and spec.precision != "fp32"
    is_quantized = {spec.method, spec.chosen_objective.reference_method} & {"qlora", "lora_int8"}
    if preset.uses_fsdp and is_quantized and in_16_bits and not fsdp_shards_bytes():
        return Refusal(
            f"before torch 2.13, {strategy} would gather quantised weights as 16-bit floats, and corrupt some.",
            "Use strategy=zero3, or upgrade torch.",
        )
    if stage and spec.train.chosen_optimizer.matrix_moments:
        return Refusal(
            f"train.optimizer={spec.train.optimizer} needs whole matrices, and {strategy} hands it flat pieces.",
            "Use strategy=fsdp.",
        )
    if stage and spec.precision == "bf16_pure":
        return Refusal(
            f"{strategy} keeps fp32 masters, and precision=bf16_pure has none.", "Use precision=bf16, or strategy=fsdp."
        )
    return None


def candidate_layouts(spec: Spec, inventory: Inventory, precision: Precision) -> list[Layout]:
    """Those that the spec allows, fastest first: replicate, shard inside a node, shard everywhere, offload."""
    world = inventory.world_size
    order: list[tuple[Preset, Offload]] = [(SINGLE if world == 1 else DDP, "none")]
    if len(inventory.nodes) > 1 and inventory.nodes[0].ranks > 1:
        order.append((HSDP, "none"))
    order.append((FSDP, "none"))
    if world > 1 and _obstacle(FSDP, "none", spec, inventory):
        order.append((ZERO3, "none"))
    order += [(ZERO2, "optimizer"), (ZERO3, "optimizer"), (ZERO3, "all"), (FSDP, "all")]
    if asked := PRESETS.get(spec.strategy):
        order = [(asked, "none"), (asked, "optimizer"), (asked, "all")]
    # On a CPU, host RAM is the device's memory, so offloading frees nothing.
    wanted = "none" if spec.offload == "auto" and inventory.device_type == "cpu" else spec.offload
    order = [(preset, offload) for preset, offload in order if wanted in ("auto", offload)]
    obstacles = [_obstacle(preset, offload, spec, inventory) for preset, offload in order]
    if all(obstacles):
        raise next(filter(None, obstacles))
    return [
        Layout(_mesh(preset, inventory), offload, precision)
        for (preset, offload), obstacle in zip(order, obstacles, strict=True)
        if obstacle is None
    ]


def check_early(spec: Spec, inventory: Inventory) -> None:
    """The refusals that need neither model nor data."""
    packages = {name: f"trackers={name}" for name in spec.trackers} | (
        {"liger_kernel": "speed.liger"} if spec.speed.liger else {}
    )
    if spec.speed.liger and inventory.device_type != "cuda":
        raise Refusal("speed.liger works only for the built-in task, on CUDA.", "Remove it.")
    for package, key in packages.items():
        if importlib.util.find_spec(package) is None:
            raise Refusal(
                f"{key} needs a package that is not installed.", f"Run: pip install {package.replace('_', '-')}"
            )
    context, world = spec.parallel.context, inventory.world_size
    if context != "auto" and world % context:
        sizes = ", ".join(str(size) for size in range(1, world + 1) if world % size == 0)
        raise Refusal(
            f"parallel.context={context} needs groups of that many devices, and there are {world} in all.",
            f"Use parallel.context=auto, or one of {sizes}.",
        )
    candidate_layouts(spec, inventory, choose_precision(spec, inventory, None)[0])


def _mesh(preset: Preset, inventory: Inventory) -> Mesh:
    shard = inventory.world_size if preset.shards_weights else 1
    if preset.over == "groups":
        shard = _hybrid_group(inventory) or 1
    return Mesh(preset, inventory.world_size // shard, shard)
