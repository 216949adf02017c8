"""Axolotl's configs."""

import re
from typing import Any

from launcher.errors import Refusal
from launcher.importer import axolotl_grpo, media, trainer
from launcher.importer.axolotl_data import carry_data, carry_tokens
from launcher.importer.translation import FOLDERS, FROM_MODEL, KERNELS, REPORTING, Translation

NAME, MODEL_KEY = "Axolotl", "base_model"
DERIVED = trainer.DERIVED | {
    r"eval_sample_packing|sample_packing_\w+_size|pad_to_sequence_len|multipack_real_batches|use_(scatter|sonic)moe"
    r"|max_packed_sequence_len|experts_implementation|quantize_moe_experts|\w+_attn_impl": KERNELS,
    r"model_type|tokenizer_type|is_\w+_derived_model|lora_fan_in_fan_out|eot_tokens|base_model_ignore_patterns"
    r"|experimental_skip_move_to_device|model_quantization_config\w*|freeze_mm_modules|cls_model_config": FROM_MODEL,
    r"dataset_prepared_path|remove_unused_columns|loss_watchdog_\w+|wandb_\w+|mlflow_\w+": FOLDERS,
    r"\w*swanlab\w*|\w*otel\w*|comet_\w+|hub_\w+|eval_(table_size|max_new_tokens|causal_lm_metrics)"
    r"|do_causal_lm_eval": REPORTING,
    r"eta_min|adam_eps|test_value": "Axolotl has no such keys, and ignores them",
    **axolotl_grpo.DERIVED,
}
HARMLESS: dict[str, Any] = axolotl_grpo.HARMLESS | {
    "shuffle_merged_datasets": (True,),
    "cosine_constant_lr_ratio": (0,),
    "tokenizer_use_fast": (True,),
    "bnb_config_kwargs": ({"bnb_4bit_use_double_quant": True},),
    "accelerator_config": ({"gradient_accumulation_kwargs": {"sync_each_batch": True}},),
}
ADVICE = trainer.ADVICE | axolotl_grpo.ADVICE
_KERNEL_PLUGINS = re.compile(r"\.(liger|cut_cross_entropy|kernels|expert_parallel|swanlab)\.")
_OBJECTIVES = ("dpo", "orpo", "kto", "grpo")
_QUOTED = {"true": True, "false": False}


def _targets(found: Translation) -> None:
    named = found.take("lora_target_modules", [], (list, str))
    named = ["^" + named.removeprefix("^").replace("language_model.", "")] if isinstance(named, str) else named
    named = [str(name) for name in named]
    if embeddings := [name for name in named if "embed" in name]:
        found.lack("lora_target_modules", embeddings, "Only linear layers are adapted. See lora.also_train")
    if found.take("lora_target_linear", False, bool):  # a projection is among those already
        named = ["all-linear", *(name for name in named if not name.endswith("_proj"))]
    weights = found.take("lora_target_parameters", [], (list, str))
    if not (named or weights or "model.adapter" in found.recipe):
        found.lack("lora_target_modules", None, "peft would choose by the architecture. The recipe adapts all")
    trainer.carry_targets(
        found, [name for name in named if name not in embeddings] or ([] if weights else ["all-linear"])
    )
    if not weights:
        return
    if sorted(str(name).rpartition(".")[2] for name in weights) != ["down_proj", "gate_up_proj"]:
        found.lack("lora_target_parameters", weights, "The recipe adapts both of the experts' weights")
    found.recipe["lora.experts"] = True
    if found.recipe.get("lora.dropout"):
        found.lack("lora_dropout", found.recipe.pop("lora.dropout"), "Adapters on experts take none")


def _unfrozen(found: Translation) -> None:
    """In Axolotl's patterns a dot is a dot, unless a plus follows it."""
    patterns = found.take("unfrozen_parameters", [], (list, str))
    patterns = [patterns] if isinstance(patterns, str) else list(map(str, patterns))
    if patterns and (found.recipe["method"] != "full" or any(re.search(r"\[\d*(:\d*)?\]$", each) for each in patterns)):
        return found.lack("unfrozen_parameters", patterns, "Only whole weights of a full fine-tune can be chosen")
    dotted = [re.sub(r"\.(?!\+)", r"\\.", each) for each in patterns]
    # A text-only class has no `language_model` in its names.
    found.set("model.train_only", [each.replace("language_model\\.", "").removesuffix("*") for each in dotted] or None)


def _weights(found: Translation) -> None:
    adapter = found.take("adapter")
    four, eight = found.take("load_in_4bit", False, bool), found.take("load_in_8bit", False, bool)
    if adapter not in (None, "", "lora", "qlora"):
        found.lack("adapter", adapter, "The recipe uses LoRA")
    adapted = "qlora" if four or adapter == "qlora" else "lora_int8" if eight else "lora"
    found.set("method", adapted if adapter else "full")
    trainer.carry_dropout(found, found.take("lora_dropout", 0, float))
    _unfrozen(found)
    if not adapter:
        for name in [name for name in found.left if name.startswith(("lora_", "peft_"))]:
            found.take(name)
        return found.derive("They have no effect without an adapter")
    found.carry({"lora_r": "lora.r", "lora_alpha": "lora.alpha"}, int)
    found.carry({"lora_model_dir": "model.adapter"})
    found.carry({"peft_use_dora": "lora.dora"}, bool)
    found.set("lora.rslora", found.take("peft_use_rslora", False, bool) or None)
    trainer.carry_whole_modules(found, list(map(str, found.take("lora_modules_to_save", [], list))))
    _targets(found)


def _objective(found: Translation) -> None:
    kind, is_reward = found.take("rl"), found.take("reward_model", False, bool)
    if (kind and kind not in _OBJECTIVES) or found.take("process_reward_model", False, bool):
        raise Refusal(
            f"{found.path} has {f'rl: {kind}' if kind else 'process_reward_model'}, which launch does not have.",
            f"It has supervised fine-tuning, {', '.join(_OBJECTIVES)} and reward models.",
        )
    if kind == "grpo":
        return axolotl_grpo.carry_settings(found)
    if is_reward and (outputs := found.take("num_labels", 1, int)) != 1:
        found.lack("num_labels", outputs, "The recipe's head has one output")
    found.set("objective", "reward" if is_reward else kind)
    if kind in ("orpo", "kto"):
        found.lack("rl", kind, "The recipe has TRL's loss, on rows that are laid out by the chat template")
        found.carry({"orpo_alpha": "orpo.beta"} if kind == "orpo" else {}, float)
        weights = {f"kto_{side}_weight": f"kto.{side}_weight" for side in ("desirable", "undesirable")}
        found.carry(weights if kind == "kto" else {}, float)
    if kind:
        found.carry(dict.fromkeys(("dpo_beta", "rl_beta"), f"{kind}.beta"), float)


def _batch(found: Translation) -> None:
    per_device = found.take("micro_batch_size", 1, int) or 1
    accumulation = found.take("gradient_accumulation_steps", 1, int) or 1
    if (whole := found.take("batch_size", 0, int)) not in (0, per_device * accumulation):
        found.notes.append(f"Axolotl does not accumulate up to batch_size. It only counts its steps as if of {whole}.")
        share = per_device * accumulation / whole
        found.recipe |= {"train.epochs": share * found.recipe["train.epochs"]} if "train.epochs" in found.recipe else {}
    sharing = (found.take("context_parallel_size", 1, int) or 1) * (found.take("tensor_parallel_size", 1, int) or 1)
    is_packed = found.take("sample_packing", False, bool) and "objective" not in found.recipe
    trainer.carry_batch(found, per_device, accumulation, sharing, is_packed)
    if found.recipe.get("objective") == "grpo":
        axolotl_grpo.count_prompts(found)


def _schedule(found: Translation) -> None:
    epochs = found.left.get("num_epochs", 1)
    trainer.carry_length(found, "num_epochs", 1)
    found.set("train.convention", "axolotl")
    steps, ratio = found.take("warmup_steps", kind=float), found.take("warmup_ratio", kind=float)
    if steps and steps < 1:
        found.notes.append("warmup_steps is read as a share of the steps. Axolotl itself takes only whole ones there.")
    if steps is None and ratio is None:
        found.set("train.warmup", "3%")
        found.set("train.warmup_limit", 100)
    else:
        found.set("train.warmup", trainer.warmup(steps or 0, ratio if steps is None else 0))
    if "train.steps" in found.recipe and "%" in found.recipe.get("train.warmup", ""):
        found.notes.append("The warm-up is a share of max_steps. If num_epochs gives fewer, Axolotl takes it of those.")
    trainer.carry_optimisation(found, "optimizer", "lr_scheduler", {"cosine": "cosine"} | trainer.SCHEDULES)
    floor = found.take("cosine_min_lr_ratio", 0, float) * found.recipe.get("train.lr", 0)
    found.set("train.min_lr", floor if floor and found.recipe.get("train.schedule") == "cosine" else None)
    for theirs, ours in {"saves_per_epoch": "checkpoint.every", "evals_per_epoch": "eval.every"}.items():
        if (times := found.take(theirs, 0, float)) <= 0:
            found.set(ours, None)
        elif "train.steps" in found.recipe or "batch_size" in found.left:  # it divides its steps by num_epochs
            found.set(ours, trainer.percent(min(1.0, 1 / (times * (float(epochs) or 1)))))
        else:
            found.set(ours, f"{int(1e4 / times) / 1e4:g}epochs")
    patience = found.take("early_stopping_patience", kind=int)
    found.set("eval.patience", patience if found.recipe.get("eval.size") != 0 else None)


def translate(found: Translation) -> None:
    # Axolotl's schema takes "false" for false.
    found.left = {
        name: _QUOTED.get(value.lower(), value) if isinstance(value, str) else value
        for name, value in found.left.items()
    }
    found.carry({MODEL_KEY: "model.name", "revision_of_model": "model.revision"}, object)
    found.set("model.trust_remote_code", found.take("trust_remote_code", False, bool) or None)
    changes = found.take("model_config", {}, dict) | found.take("overrides_of_model_config", {}, dict)
    found.set("model.router_loss", changes.pop("output_router_logits", None) or None)
    found.set("model.config", changes or None)
    if media.axolotl_has_media(found):
        found.has_media = True
        media.carry_axolotls(found)
    for step in (_objective, _weights, carry_tokens, carry_data, _schedule, _batch):
        step(found)
    trackers = {"wandb": found.take("use_wandb", found.left.get("wandb_project"))}
    trackers |= {name: found.take(f"use_{name}") for name in ("tensorboard", "mlflow")}
    found.set("trackers", [name for name, is_used in trackers.items() if is_used] or None)
    for plugin in found.take("plugins", [], list):
        if not _KERNEL_PLUGINS.search(str(plugin)):
            found.lack("plugins", plugin)
    found.derive(KERNELS)
