"""LLaMA-Factory's configs."""

import re
from typing import Any

from launcher.errors import Refusal
from launcher.importer import media, trainer
from launcher.importer.llama_factory_data import carry_data, names_in
from launcher.importer.translation import FOLDERS, KERNELS, PRECISION, Translation

NAME, MODEL_KEY = "LLaMA-Factory", "model_name_or_path"
DERIVED = trainer.DERIVED | {
    r"flash_attn|\w+_fusion|overlap_\w+|use_distributed_optimizer|moe_(grouped_gemm|token_dispatcher_type)"
    r"|recompute_granularity|sequence_parallel": KERNELS,
    r"mixed_precision": PRECISION,
    r"(image|video)_(max|min)_pixels|video_(fps|maxlen)|media_dir": "They are for kinds of row that the data lacks",
    r"do_(train|eval)|export_hf_on_finish": FOLDERS,
}
HARMLESS: dict[str, Any] = {
    **dict.fromkeys(("double_quantization", "freeze_vision_tower", "freeze_multi_modal_projector"), (True,)),
    "quantization_type": ("nf4",),
    "mix_strategy": ("concat",),
}
ADVICE = trainer.ADVICE
_STAGES = {"sft": None, "pt": None, "rm": "reward", "dpo": "dpo", "kto": "kto"}
_SCHEDULES = {"linear": "linear", "warmup_stable_decay": "wsd"} | trainer.SCHEDULES
_SHARING_A_ROW = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")


def _frozen(found: Translation) -> None:
    count, spread = found.take("freeze_trainable_layers", 2, int), found.take("use_llama_pro", False, bool)
    if (modules := names_in(found.take("freeze_trainable_modules", "all"))) != ["all"]:
        found.lack("freeze_trainable_modules", modules, "The recipe trains those blocks whole")
    blocks = f"{'spread' if spread else 'last' if count > 0 else 'first'}:{abs(count)}"
    extra = [f".*{re.escape(name)}" for name in names_in(found.take("freeze_extra_modules"))]
    found.set("model.train_only", [blocks, *extra])


def _weights(found: Translation) -> None:
    kind, bits = found.take("finetuning_type", "lora", str), found.take("quantization_bit", kind=int)
    if kind not in ("lora", "full", "freeze"):
        found.lack("finetuning_type", kind, "The recipe uses LoRA")
    if (how := found.take("quantization_method", "bnb")) not in ("bnb", "bitsandbytes") or bits not in (None, 4, 8):
        found.lack("quantization_method", f"{how}, {bits} bits", "The recipe uses bitsandbytes")
    found.set("method", "full" if kind in ("full", "freeze") else {None: "lora", 8: "lora_int8"}.get(bits, "qlora"))
    trainer.carry_dropout(found, found.take("lora_dropout", 0, float))
    if kind == "freeze":
        _frozen(found)
    if found.recipe["method"] == "full":
        return
    if (adapters := names_in(found.take("adapter_name_or_path")))[1:]:
        found.lack("adapter_name_or_path", adapters[:-1], "Merge these into the base first")
    found.set("model.adapter", adapters[-1] if adapters else None)
    found.set("lora.r", rank := found.take("lora_rank", 8, int))
    found.set("lora.alpha", found.take("lora_alpha", 2 * rank, float))
    found.set("lora.rslora", found.take("use_rslora", False, bool) or None)
    targets = names_in(found.take("lora_target", "all"))
    trainer.carry_targets(found, ["all-linear"] if targets == ["all"] else targets)
    trainer.carry_whole_modules(found, names_in(found.take("additional_target")))
    found.carry({"use_dora": "lora.dora"}, bool)
    if not found.recipe.get("lora.dora") and not found.recipe.get("lora.also_train"):  # it also speeds up vectors
        found.carry({"loraplus_lr_ratio": "lora.b_lr_ratio"}, float)


def _objective(found: Translation, stage: str) -> None:
    objective, loss = _STAGES[stage], found.take("pref_loss", "sigmoid", str)
    if stage == "dpo" and loss == "orpo":
        objective = "orpo"
    elif stage == "dpo" and loss != "sigmoid":
        found.lack("pref_loss", loss, "The recipe uses DPO's own loss")
    elif stage == "sft" and found.take("use_dft_loss", False, bool):
        objective = "dft"
    found.set("objective", objective)
    found.set("orpo.likelihood", "response" if objective == "orpo" else None)
    if stage in ("dpo", "kto"):
        found.carry({"pref_beta": f"{objective}.beta"}, float)
    if stage == "kto":
        found.carry({"kto_chosen_weight": "kto.desirable_weight"}, float)
        found.carry({"kto_rejected_weight": "kto.undesirable_weight"}, float)
    if objective in ("dpo", "kto"):  # with an adapter to go on from, its reference is still the bare base
        bare = found.recipe["model.name"] if found.left.get("adapter_name_or_path") else None
        found.set("reference", found.take("ref_model", bare))


def _batch(found: Translation, is_text: bool) -> None:
    per_device = found.take("per_device_train_batch_size", 8, int)
    accumulation, sharing = found.take("gradient_accumulation_steps", 1, int), 1
    for name in _SHARING_A_ROW:
        if (size := found.take(name, 1, int) or 1) > 1:
            found.lack(name, size, "It needs Megatron. The batch is that of devices that share their rows")
        sharing *= size
    is_neat, asks = found.take("neat_packing", False, bool), found.take("packing", kind=bool)
    is_packed = (is_neat or asks) and found.recipe.get("objective") in (None, "dft") and not is_text
    if is_neat or asks:  # it keeps a place for one token of padding
        found.recipe["data.max_length"] -= 1
    if is_text and asks is not False:
        found.recipe |= {"data.windows": "joined", "data.min_length": found.recipe["data.max_length"]}
    elif is_text:
        found.lack("packing", False, "It cuts each text. The recipe trains the rest too")
    elif is_packed and not is_neat:
        found.lack("packing", True, "Packed examples do not see each other here, as with neat_packing")
    trainer.carry_batch(found, per_device, accumulation, sharing, bool(is_packed))


def translate(found: Translation) -> None:
    for name, value in list(found.left.items()):
        if isinstance(value, str) and value.lower() in ("true", "false"):
            found.left[name] = value.lower() == "true"
            if not found.left[name]:
                found.lack(name, value, "LLaMA-Factory takes any quoted word for true. The recipe takes it for false")
    found.carry({MODEL_KEY: "model.name", "model_revision": "model.revision"})
    found.set("model.trust_remote_code", found.take("trust_remote_code", False, bool) or None)
    if (stage := found.take("stage", "sft", str)) not in _STAGES:
        raise Refusal(f"{found.path} has stage: {stage}, which launch does not have.", f"It has {', '.join(_STAGES)}.")
    if not found.left.get("dataset") or found.left.get("do_train") is False:
        raise Refusal(
            f"{found.path} trains nothing.", "To merge, prompt or score, see `launch export`, `sample` and `eval`."
        )
    _objective(found, stage)
    _weights(found)
    if weight := found.take("moe_aux_loss_coef", 0, float):
        found.set("model.router_loss", True)
        found.set("model.config", {"router_aux_loss_coef": weight})
    carry_data(found, is_text=stage == "pt")
    if found.has_media:
        media.carry_llama_factorys(found)
    if saved := found.take("tokenized_path", kind=str):
        if found.beside(saved):
            found.lack("tokenized_path", saved, "It would train on those tokens. Give the folder as data.path")
        found.derive(FOLDERS)
    _batch(found, is_text=stage == "pt")
    trainer.carry_length(found, "num_train_epochs", 3)
    found.set("train.convention", "llama_factory")
    found.set("train.lr", found.take("learning_rate", 5e-5, float))
    found.set(
        "train.warmup", trainer.warmup(found.take("warmup_steps", 0, float), found.take("warmup_ratio", 0, float))
    )
    trainer.carry_optimisation(found, "optim", "lr_scheduler_type", _SCHEDULES)
    found.set("train.optimizer", "muon" if found.take("use_muon", False, bool) else None)
    if found.take("pure_bf16", False, bool):
        found.lack("pure_bf16", True, "The recipe has precision=bf16_pure, which may round otherwise")
        found.set("precision", "bf16_pure")
    found.carry({"early_stopping_steps": "eval.patience"}, int)
    trackers = [name for name in names_in(found.take("report_to")) if name != "none"]
    if others := [name for name in trackers if name not in ("wandb", "tensorboard", "mlflow")]:
        found.notes.append(f"Nothing is reported to {', '.join(others)}.")
    found.set("trackers", [name for name in trackers if name not in others] or None)
