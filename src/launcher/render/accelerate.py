"""`accelerate.yaml`, for starting the same workers with `accelerate launch`."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from launcher import migration
from launcher.errors import Refusal, first_line
from launcher.plan.schema import Plan

# These say where and how the processes start, which is accelerate's to do. The workers check how many there are.
_STARTING = re.compile(
    r"compute_environment|main_process_\w+|machine_rank|rdzv_\w+|same_network|gpu_ids|debug|num_(machines|processes)"
    r"|(num_cpu_threads|enable_cpu_affinity|main_training_function|deepspeed_(config_file|multinode_launcher|hostfile))\w*"
)


def rendezvous_port(plan: Plan) -> int:
    """Differs from run to run, and lies below the ports that the kernel hands out."""
    return 20000 + int(plan.run_id, 16) % 10000


def _settings(plan: Plan, folder: Path) -> dict[str, Any]:
    # accelerate starts only one process for MULTI_CPU, so CPU ranks are MULTI_GPU too. The plan picks the device.
    mesh, kind = plan.mesh, "MULTI_GPU" if plan.world_size > 1 else "NO"
    if mesh.preset.shards != "nothing":
        kind = "FSDP" if mesh.preset.uses_fsdp else "DEEPSPEED"
    settings: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": kind,
        "num_machines": plan.nodes,
        "num_processes": plan.world_size,
        "machine_rank": 0,
        "main_process_port": rendezvous_port(plan),
        "rdzv_backend": "static",
        "same_network": True,
        "use_cpu": False,
    }
    if plan.device_type == "cuda":
        settings["gpu_ids"] = plan.environment.get("CUDA_VISIBLE_DEVICES", "all")
    if plan.zero_stage:  # precision stands in ds_config.json alone
        settings["deepspeed_config"] = {
            "deepspeed_config_file": str(folder / "ds_config.json"),
            "deepspeed_multinode_launcher": "standard",
            "zero3_init_flag": plan.zero_stage == 3,
        }
    else:
        settings["mixed_precision"] = plan.precision if plan.precision in ("bf16", "fp16") else "no"
    if kind == "FSDP":
        settings["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_reshard_after_forward": True,
            "fsdp_offload_params": plan.offload == "all",
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP" if plan.model.block_classes else "NO_WRAP",
            "fsdp_transformer_layer_cls_to_wrap": ",".join(plan.model.block_classes),
        }
    if mesh.is_hybrid:
        # Its own context ranks would come on top of these; the plan's are among them.
        sizes = {"dp_replicate": mesh.replicate, "dp_shard": mesh.shard, "tp": 1, "cp": 1}
        settings["parallelism_config"] = {f"parallelism_config_{name}_size": size for name, size in sizes.items()}
    return settings


def accelerate_yaml(plan: Plan, folder: Path) -> str:
    shown = shlex.quote(str(folder)) if str(folder).isprintable() else "RUN"
    # But for one process, accelerate starts torchrun, which reads $$ as $.
    argument = shown if plan.mesh.preset.over == "one device" else shown.replace("$", "$$")
    nodes = " --machine_rank N --main_process_ip HEAD" if plan.nodes > 1 else ""
    return (
        "# Generated from plan.json. To train with it" + (", on each node" if plan.nodes > 1 else "") + ":\n"
        f"#   accelerate launch --config_file {shown}/accelerate.yaml{nodes} -m launcher.train {argument}\n"
        + yaml.safe_dump(_settings(plan, folder), sort_keys=False, width=10**6)
    )


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    """Without what is off, which is as good as absent."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flat(value)
        elif value and str(value).lower() != "no" and not _STARTING.fullmatch(str(name)):
            flat[name] = value
    return flat


def check_accelerate_yaml(plan: Plan, folder: Path) -> None:
    """The workers follow the plan, so an edit that says otherwise would do nothing."""
    path = folder / "accelerate.yaml"
    if not path.is_file():
        return
    try:
        found = _flat(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, AttributeError) as error:
        raise Refusal(f"cannot read {path}: {first_line(error)}", "`launch resume` writes it anew.") from None
    expected = _flat(_settings(plan, folder))
    migration.accelerate_settings(folder / "plan.json", found, expected)
    fix = "Change the run with `launch resume RUN KEY=VALUE…`, which writes the file anew."
    for name in sorted(found.keys() | expected.keys(), key=str):
        if found.get(name) != expected.get(name):
            has, wanted = (each.get(name, "off") for each in (found, expected))
            raise Refusal(f"{path} has {name}: {has}, and the plan has {wanted}.", fix)
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if asked not in ("no", plan.precision):
        raise Refusal(f"accelerate was started with mixed precision {asked}, and the plan has {plan.precision}.", fix)
