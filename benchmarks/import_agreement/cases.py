"""Configs for the keys that the tools' own examples do not use, or use only beside something unsupported."""

import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from benchmarks.import_agreement import world
from benchmarks.import_agreement.staging import Case
from launcher.importer import axolotl_data, llama_factory_data, translate

# Keys that say where things are or go, and keys that are only ever derived, flagged or refused.
_NOT_COMPARED = {"revision_of_model", "model_revision", "use_wandb", "use_mlflow", "use_tensorboard", "report_to"}
_NOT_COMPARED |= {"deepspeed", "plugins", "tokenized_path", "pretraining_dataset", "process_reward_model", "pure_bf16"}
_NOT_COMPARED |= {"tensor_model_parallel_size", "pipeline_model_parallel_size"}
_CHATS = [{"path": "chats", "type": "chat_template"}]
_AXOLOTL: dict[str, Any] = {"base_model": "tiny", "datasets": _CHATS, "learning_rate": 1e-4, "num_epochs": 3}
_AXOLOTL |= {"micro_batch_size": 2, "gradient_accumulation_steps": 2}
_LORA: dict[str, Any] = {"adapter": "lora", "lora_r": 4, "lora_alpha": 12}
_FACTORY: dict[str, Any] = {"model_name_or_path": "tiny", "do_train": True, "dataset": "plain", "template": "llama3"}
_FACTORY |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
_ADAM = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.5, "max_grad_norm": 0.3}
_PAIR = {"messages": "conversations", "chosen": "chosen", "rejected": "rejected"}
_CATALOGUE: dict[str, Any] = {
    "plain": {},
    "whole": {"columns": {"prompt": "instruction", "query": "input", "response": "output"}},
    "renamed": {"columns": {"prompt": "q", "query": "more", "response": "a", "system": "system"}},
    "no_input": {"columns": {"prompt": "instruction", "response": "output"}},
    "chats": {"formatting": "sharegpt", "columns": {"messages": "conversations"}},
    "pairs": {"formatting": "sharegpt", "ranking": True, "columns": _PAIR},
    "verdicts": {"formatting": "sharegpt", "columns": {"messages": "conversations", "kto_tag": "label"}},
}
_CATALOGUE["whole"]["columns"] |= {"system": "system", "history": "history"}


def _adapter(root: Path, eos: str) -> str:
    """One that has been trained, as far as its values go."""
    base = transformers.AutoModelForCausalLM.from_pretrained(world.model_folder(root, "llama", False, eos))
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    config.task_type = "CAUSAL_LM"
    peft.get_peft_model(base, config).save_pretrained(folder := root / f"adapter-{len(eos)}")
    return str(folder)


def axolotl_cases(root: Path) -> list[Case]:
    (template := root / "template.jinja").write_text(world.OWN_TEMPLATE.replace("<|im_start|>", "<|user|>"))
    alpaca, linear = [{"path": "rows", "type": "alpaca"}], _LORA | {"lora_target_linear": True}
    thinking = [_CHATS[0] | {"field_thinking": "thinking", "template_thinking_key": "thinking"}]
    mlp = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    changes: dict[str, dict[str, Any]] = {
        **{f"template {name}": {"chat_template": name} for name in axolotl_data.TEMPLATES},
        **{
            kind: {"datasets": [{"path": "rows", "type": kind}]} for kind in ("alpaca:chat", "alpaca:phi", "completion")
        },
        "tokens already": {"datasets": [{"path": "rows"}]},
        "alpaca, SentencePiece": {"datasets": alpaca, "tokenizer_type": "LlamaTokenizer", "train_on_inputs": True},
        "no warm-up key": {"max_steps": 200, "eval_steps": 0.3, "save_steps": 0.6, "val_set_size": 0.07},
        "the longest default warm-up": {"max_steps": 5000, "evals_per_epoch": 2, "val_set_size": 7, "seed": 3},
        "patience": {"early_stopping_patience": 2, "eval_steps": 5, "save_steps": 10, "val_set_size": 9},
        "a floor, and Adam": _ADAM | {"cosine_min_lr_ratio": 0.2, "warmup_steps": 1, "save_total_limit": 3},
        "linear": {"lr_scheduler": "linear", "warmup_ratio": 0.1, "optimizer": "adamw_torch"},
        "constant": {"lr_scheduler": "constant", "warmup_ratio": 0.1, "excess_length_strategy": "truncate"},
        "batch_size": {"batch_size": 6, "gradient_accumulation_steps": None},
        "shared rows": {"context_parallel_size": 2, "tensor_parallel_size": 2},
        "all linear and the head": linear | {"lora_target_modules": ["lm_head", "q_proj"]},
        "a pattern": _LORA | {"lora_target_modules": r"model.layers.1.(mlp|self_attn).(up|q)_proj"},
        "DoRA, rsLoRA": linear | {"peft_use_dora": True, "peft_use_rslora": True},
        "an adapter to go on from": _LORA | {"lora_model_dir": _adapter(root, "</s>")},
        "experts alone": _LORA | {"lora_target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
        "experts by name": _LORA | {"lora_target_modules": mlp},
        "router loss": {
            "model_config": {"output_router_logits": True},
            "micro_batch_size": 2,
            "gradient_accumulation_steps": 1,
        },
        "config": {"overrides_of_model_config": {"rms_norm_eps": 0.01}},
        "tokens": {"tokens": ["river stone", "fern"], "resize_token_embeddings_to_32x": True},
        "tied embeddings": linear | {"lora_modules_to_save": ["embed_tokens", "lm_head"]},
        "special tokens": {
            "chat_template": "deepseek_v2",
            "special_tokens": {"bos_token": "<|startoftext|>", "eos_token": "<|eot|>", "unk_token": "<|endoftext|>"},
        },
        "unfrozen": {"unfrozen_parameters": ["^lm_head.weight$", "model.layers.1.mlp"]},
        "thinking": {"datasets": thinking},
        "a template's file": {"chat_template_jinja": str(template), "train_on_inputs": "false"},
        "a template's variables": {
            "chat_template_jinja": "{{ opening }}" + world.OWN_TEMPLATE,
            "chat_template_kwargs": {"opening": "Hello"},
        },
        "its own evaluation data": {"test_datasets": [_CHATS[0] | {"field_messages": "turns"}], "evals_per_epoch": 3},
        "selection": {"min_sample_len": 45, "dataset_exact_deduplication": True, "eta_min": 1e-3, "adam_eps": 0.1},
        "in order": {"curriculum_sampling": True, "sample_packing": True, "sample_packing_sequentially": True},
        "8 bits": linear | {"load_in_8bit": True, "optimizer": "paged_adamw_32bit", "trust_remote_code": True},
        "reward": {
            "reward_model": True,
            "num_labels": 1,
            "datasets": [{"path": "x", "type": "bradley_terry.chat_template"}],
        },
        "DPO": linear | {"rl": "dpo", "rl_beta": 0.3, "datasets": [{"path": "pairs", "type": "chat_template.default"}]},
        "DPO in full": {"rl": "dpo", "dpo_beta": 0.2, "datasets": [{"path": "pairs", "type": "chat_template.default"}]},
    }
    models = {"experts by name": "mixture", "tied embeddings": "tied"}
    return [Case("axolotl", name, _AXOLOTL | each, model=models.get(name)) for name, each in changes.items()]


def factory_cases(root: Path) -> list[Case]:
    pairs, adapter = {"stage": "dpo", "dataset": "pairs", "pref_beta": 0.3}, _adapter(root, "<|eot_id|>")
    evaluating = {"eval_strategy": "steps", "eval_steps": 0.3}
    changes: dict[str, dict[str, Any]] = {
        **{f"template {name}": {"template": name, "dataset": "chats"} for name in llama_factory_data.TEMPLATES},
        **{f"columns: {name}": {"dataset": name} for name in ("plain", "whole", "renamed", "no_input")},
        "the last turn": {"dataset": "chats", "mask_history": True},
        "prompts too": {"train_on_prompt": True, "max_samples": 50, "seed": 3},
        "neat packing": {"neat_packing": True, "packing": True},
        "warmup_stable_decay": _ADAM | {"lr_scheduler_type": "warmup_stable_decay", "warmup_ratio": 0.1},
        "held out": evaluating | {"val_size": 0.07, "save_total_limit": 2, "save_steps": 20, "optim": "adamw_8bit"},
        "its own evaluation data": evaluating | {"eval_dataset": "renamed", "warmup_steps": 7},
        "patience": {"val_size": 8, "eval_strategy": "steps", "eval_steps": 5, "save_steps": 5}
        | {"early_stopping_steps": 2, "metric_for_best_model": "loss"},
        "LoRA's settings": {
            "lora_target": "q_proj,down_proj",
            "lora_alpha": 5,
            "lora_dropout": 0.1,
            "use_rslora": True,
        },
        "DoRA, and whole modules": {"use_dora": True, "additional_target": "embed_tokens,norm"},
        "the first blocks": {
            "finetuning_type": "freeze",
            "freeze_trainable_layers": -1,
            "freeze_extra_modules": "lm_head",
        },
        "router loss": {"finetuning_type": "full", "moe_aux_loss_coef": 0.5, "gradient_accumulation_steps": 1},
        "DPO from an adapter": pairs | {"adapter_name_or_path": adapter},
        "DPO with a reference": pairs | {"ref_model": str(world.model_folder(root, "tied", False, "<|eot_id|>"))},
        "ORPO": pairs | {"pref_loss": "orpo"},
        "KTO's weights": {"stage": "kto", "dataset": "verdicts", "kto_chosen_weight": 2.0, "kto_rejected_weight": 0.5},
    }
    return [
        Case("llama_factory", name, _FACTORY | each, _CATALOGUE, has_long_rows="mask_history" not in each)
        for name, each in changes.items()
    ]


def carried_keys(tool: str) -> set[str]:
    """Each key that the importer looks for under any method and objective."""
    variants: list[dict[str, Any]] = [
        _AXOLOTL,
        _AXOLOTL | _LORA,
        _AXOLOTL | {"rl": "dpo"},
        _AXOLOTL | {"reward_model": True},
    ]
    if tool != "axolotl":
        variants = [_FACTORY | {"stage": stage} for stage in ("sft", "dpo", "kto")]
        variants.append(_FACTORY | {"finetuning_type": "freeze"})
    known = {key for each in variants for key in translate(Path("config.yaml"), 1, json.dumps(each)).known}
    return known - _NOT_COMPARED - (set() if tool == "axolotl" else {"context_parallel_size"})
