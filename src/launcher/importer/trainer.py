"""The keys that both tools have from transformers' Trainer."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from launcher.decoding import open_text
from launcher.errors import Refusal
from launcher.importer.translation import ANYWAY, FOLDERS, KERNELS, LAYOUT, MEMORY, PRECISION, Translation

_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit", "adamw_torch_8bit"), "adamw_8bit"),
    "paged_adamw_8bit": "paged_adamw_8bit",
}
SCHEDULES = {"constant_with_warmup": "constant", **{name: name for name in ("cosine", "linear", "constant")}}
_EXPERT_LAYERS = {"all-linear", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
DERIVED = {
    r"fsdp\w*|ddp\w*|device_map|dp_(shard|replicate)_size|expert_\w*parallel\w*|use_ray|ray_\w+": LAYOUT,
    r"\w*gradient_checkpointing\w*|use_reentrant_gc|activation_offloading|tiled_mlp|low_cpu_mem_usage"
    r"|\w*eval_batch_size": MEMORY,
    r"(flash|flex|sdp|xformers|eager|fused)_att\w+|attn_implementation|flash_optimum|\w*liger\w*|torch_compile\w*"
    r"|\w*cut_cross_entropy|use_unsloth\w*|unsloth_\w+|lora_\w+_kernel|use_\w*kernels|tf32": KERNELS,
    r"bf16|fp16|b?float16|torch_dtype": PRECISION,
    r"output_dir|overwrite_\w+|logging_steps|run_name|plot_loss|save_(only_model|safetensors|strategy|first_step)"
    r"|eval(uation)?_strategy|auto_resume_from_checkpoints|\w*num_(workers|proc)|debug|strict"
    r"|dataloader_(pin_memory|prefetch_factor|persistent_workers)|\w*(hub|auth)_token|cache_dir": FOLDERS,
}
ADVICE = {
    "resume_from_checkpoint": "The recipe starts at step 1. For its weights alone, set model.adapter or model.name",
    "streaming": "The whole data is tokenised first. data.limit bounds that",
    "group_by_length": "A step's examples are drawn at random",
}


def carry_optimisation(found: Translation, optimizer: str, schedule: str, schedules: dict[str, str]) -> None:
    """With the tool's own names for those two keys. The first of its `schedules` is its default."""
    if (name := found.take(optimizer, "adamw_torch", str)) not in _OPTIMIZERS:
        found.lack(optimizer, name, f"The recipe uses {'our muon' if name == 'muon' else 'adamw'}")
    ours = "muon" if name == "muon" else _OPTIMIZERS.get(name, "adamw")
    found.set("train.optimizer", None if ours == "adamw" else ours)
    if (name := found.take(schedule, next(iter(schedules)), str)) not in schedules:
        found.lack(schedule, name, "The recipe uses cosine")
    found.set("train.schedule", schedules.get(name))
    if name == "constant":  # the Trainer's has no warm-up
        found.recipe.pop("train.warmup", None)
        found.recipe.pop("train.warmup_limit", None)
    betas = [found.take("adam_beta1", 0.9, float), found.take("adam_beta2", 0.999, float)]
    found.set("train.betas", None if betas == [0.9, 0.999] else betas)
    found.carry({"learning_rate": "train.lr", "weight_decay": "train.weight_decay"}, float)
    found.carry({"max_grad_norm": "train.clip", "adam_epsilon": "train.epsilon"}, float)
    found.carry({"seed": "train.seed", "save_total_limit": "checkpoint.keep"}, int)
    for theirs, key in {"save_steps": "checkpoint.every", "eval_steps": "eval.every"}.items():
        if every := found.take(theirs, 0, float):
            found.set(key, f"{every:.0f}steps" if every >= 1 else percent(every))
    found.derive(ANYWAY)
    _check_deepspeed(found)


def percent(share: float) -> str:
    """Rounded down, since a share of the steps is rounded up."""
    return f"{math.floor(round(share * 1e10, 3)) / 1e8:.8f}".rstrip("0").rstrip(".") + "%"


def warmup(steps: float, ratio: float) -> str | None:
    """Steps below 1 are a share too."""
    return f"{steps:.0f}steps" if steps >= 1 else percent(steps or ratio) if steps or ratio else None


def _check_deepspeed(found: Translation) -> None:
    """Its file may have an optimizer or a schedule of its own, which then wins."""
    settings: Any = found.take("deepspeed", {}, (str, dict))
    if isinstance(settings, str) and (file := found.beside(settings)):
        with open_text(file) as text:
            try:
                settings = json.load(text)
            except ValueError as error:
                raise Refusal(f"{file} is not valid JSON: {error}.") from None
    own = [part for part in ("optimizer", "scheduler") if isinstance(settings, dict) and settings.get(part)]
    if own:
        found.lack("deepspeed", own, "The recipe has the config's own")
    found.derive(LAYOUT)


def carry_dropout(found: Translation, lora_dropout: float) -> None:
    """The preference trainers turn all dropout off. The others keep the model's too."""
    is_off = found.recipe.get("objective") in ("dpo", "orpo", "kto", "grpo")
    if found.recipe.get("objective") == "grpo" and lora_dropout and found.recipe["method"] != "full":
        found.lack("lora_dropout", lora_dropout, "The trainer's probabilities would not be the sampler's")
    found.set("lora.dropout", None if is_off or found.recipe["method"] == "full" else lora_dropout or None)
    found.set("model.dropout", None if is_off else True)


def carry_targets(found: Translation, targets: Sequence[str]) -> None:
    """peft takes the names of an MLP's layers to mean a mixture's experts too."""
    found.set("lora.targets", None if list(targets) == ["all-linear"] else list(targets))
    if _EXPERT_LAYERS & set(targets) and "model.adapter" not in found.recipe:
        found.recipe["lora.experts"] = "by_name"


def carry_whole_modules(found: Translation, names: Sequence[str]) -> None:
    """peft trains a copy of each, so tied embeddings part. It takes `norm` to mean `input_layernorm` too."""
    embeddings = ("embed_tokens", "lm_head")
    found.set("lora.also_train", [name if name in embeddings else f"^.*{re.escape(name)}" for name in names] or None)
    found.set("lora.untie_head", any(name.endswith(embeddings) for name in names) or None)


def carry_length(found: Translation, epochs: str, default_epochs: float) -> None:
    steps, count = found.take("max_steps", 0, int), found.take(epochs, default_epochs, float)
    found.set(*(("train.steps", steps) if steps > 0 else ("train.epochs", count)))


def carry_batch(found: Translation, per_device: int, accumulation: int, sharing: int, is_packed: bool) -> None:
    """`sharing` devices work on the same rows, under context, tensor or pipeline parallelism."""
    if found.devices > 1 and found.devices % sharing:
        raise Refusal(f"{found.path} has {sharing} devices share each row, and --devices is {found.devices}.")
    copies = max(1, found.devices // sharing)
    rows, length = per_device * accumulation * copies, found.recipe["data.max_length"]
    devices = f"{copies} (--devices)" if sharing == 1 else f"{copies} (--devices, of which {sharing} share each row)"
    told = f"A step is {per_device} a device x {accumulation} accumulated x {devices}"
    if is_packed:
        found.set("train.global_batch_tokens", rows * length)
        found.notes.append(f"{told} packed rows of {length:,} tokens, on any hardware.")
    else:
        found.set("train.global_batch_size", rows)
        found.notes.append(f"{told} examples, on any hardware.")


def carry_held_out(found: Translation, name: str) -> None:
    size = found.take(name, 0, float)
    found.set("eval.size", size if 0 < size < 1 else int(size))


def carry_sources(found: Translation, sources: list[dict[str, Any]]) -> None:
    for name, value in sources[0].items() if len(sources) == 1 else [("sources", sources or None)]:
        found.set(f"data.{name}", value)


def carry_evaluation(found: Translation, source: dict[str, Any], trained: list[dict[str, Any]]) -> None:
    """Each of its keys is set, since those that are not would be the training data's."""
    if trained and trained[0].get("path") == source.get("path") and trained[0].get("config"):
        source = {"config": "default"} | source
    for name, value in source.items():
        found.set(f"eval.{name}", value)
    if source in trained:
        found.set("eval.keep_apart", False)
        found.notes.append("It evaluates on data that it trains on.")
