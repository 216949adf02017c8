"""For the doctor: whether another tool's recipe fits, by the importer and the planner."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.api.planning import plan_only
from launcher.doctor.configs import Config
from launcher.doctor.finding import Finding, Place, is_on, number, text
from launcher.errors import Refusal
from launcher.hardware.nvml import visible_cards
from launcher.importer import translate
from launcher.spec.schema import Spec
from launcher.units import counted, size


def _as_configured(config: Config, spec: Spec, devices: int) -> dict[str, Any]:
    """What the importer leaves to the plan, and that tool takes from the file."""
    settings = config.settings
    rows = number(settings, "micro_batch_size") or number(settings, "per_device_train_batch_size") or 1
    stage = re.search(r"(?:zero|_z)([123])", text(settings, "deepspeed"))  # as in zero2.json or ds_z3_config.json
    zero = stage and f"zero{stage[1]}"
    shards = any(text(settings, key) not in ("", "[]", "False") for key in ("fsdp", "fsdp_config"))
    recomputes = text(settings, "gradient_checkpointing", str("base_model" not in settings)).lower() != "false"
    offloads = "offload" in text(settings, "deepspeed") or any(
        is_on(settings, key) for key in settings if key.endswith("offload_params")
    )
    strategy = zero or ("single" if devices == 1 else "fsdp" if shards else "ddp")
    return {
        "strategy": strategy,
        "offload": "optimizer" if offloads and zero else "all" if offloads and shards and devices > 1 else "none",
        "memory": {"micro_batch_tokens": rows * spec.data.max_length, "must_fit": False, "tiled_mlp": False}
        | {"activation_checkpointing": recomputes and not is_on(settings, "disable_gradient_checkpointing")}
        | {"activation_offload": False},
        "parallel.context": 1,
        "speed.fused": False,
        "trackers": (),
        "model.trust_remote_code": False,  # the doctor runs nobody's code
    }


def check_recipe(config: Config, devices: int | None, model: Path | None) -> Iterator[Finding]:
    """`model` is a folder with its config.json, where one was given."""
    cards, file = visible_cards(), str(config.path)
    devices = devices or len(cards) or 1
    try:
        spec = translate(config.path, devices, config.source).spec()
        changes = _as_configured(config, spec, devices) | ({"model.name": str(model)} if model else {})
        plan = plan_only(spec.replace(changes | {"hardware.devices_per_node": devices, "hardware.device_type": "cuda"}))
    except Refusal as refusal:
        message = f"Whether this recipe fits was not worked out: {refusal.problem}"
        yield Place(file, 1).note("not-worked-out", message, "If the model is out of reach, add its config.json.")
        return
    rank = plan.ranks[0]
    need, is_here = rank.peak_bytes + rank.headroom_bytes, len(cards) >= devices
    message = f"As configured, it needs about {size(need)} on each of {counted(devices, 'GPU')}, at its full length."
    if is_here and need > rank.capacity_bytes:
        message += f" The {rank.device} here has {size(rank.capacity_bytes)}."
        fix = "Use a smaller micro-batch, checkpointing, sharding or QLoRA. `launch import` leaves that to the plan."
        yield Place(file, 1).warning("recipe-does-not-fit", message, fix)
    else:
        message += f" That fits the {rank.device} here." if is_here else ""
        fix = "To plan for other cards: `launch import`, then `launch plan`."
        yield Place(file, 1).note("recipe-memory", message, fix)
