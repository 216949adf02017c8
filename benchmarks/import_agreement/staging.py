"""Making a tool's config runnable on a CPU: a tiny model, our rows in its formats, and no kernels or sharding."""

import copy
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.import_agreement import world
from launcher.importer import axolotl, axolotl_data, llama_factory, llama_factory_data, translation

STEPS, RATE = 6, 2e-3
_MOST_ROWS_A_STEP = 8
_NOT_ON_A_CPU = (translation.LAYOUT, translation.MEMORY, translation.KERNELS, translation.PRECISION)
_NOT_ON_A_CPU += (translation.REPORTING, translation.FOLDERS)
_KEPT = ("eval_strategy", "save_strategy", "do_train", "remove_unused_columns")
_DROPPED = (
    r"(context|tensor|tensor_model|pipeline_model)_parallel_size|deepspeed|plugins|use_packed_sequences"
    r"|model_type|tokenizer_type|cls_model_config|model_quantization_config\w*|revision_of_model"
    r"|tokenized_path|report_to|use_wandb|use_tensorboard"
)
"""Besides those: other layouts, the real model's classes, and where things go."""


@dataclass
class Case:
    """One config for both programs. `catalogue` is LLaMA-Factory's `dataset_info.json`."""

    tool: str
    name: str
    config: dict[str, Any]
    catalogue: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    has_long_rows: bool = True

    @property
    def is_axolotl(self) -> bool:
        return self.tool == "axolotl"


def _without_hardware(case: Case) -> dict[str, Any]:
    derived = (axolotl if case.is_axolotl else llama_factory).DERIVED
    patterns = [pattern for pattern, reason in derived.items() if reason in _NOT_ON_A_CPU]

    def is_kept(key: str) -> bool:
        return key in _KEPT or not any(re.fullmatch(pattern, key) for pattern in (*patterns, _DROPPED))

    return {key: copy.deepcopy(value) for key, value in case.config.items() if value is not None and is_kept(key)}


def _model(case: Case, root: Path) -> str:
    config = case.config
    is_mixture = any(config.get(key) for key in ("lora_target_parameters", "model_config", "moe_aux_loss_coef"))
    name = case.model or ("mixture" if is_mixture else "deep" if config.get("use_llama_pro") else "llama")
    layout = axolotl_data.TEMPLATES.get(config.get("chat_template", ""))
    layout = layout or llama_factory_data.TEMPLATES.get(config.get("template", ""))
    eos = (layout and layout.end_token) or "</s>"  # as a chat model has it
    return str(world.model_folder(root, name, "Llama" in str(config.get("tokenizer_type")), eos))


def _axolotl_rows(entry: dict[str, Any], parts: dict[str, Any], has_no_system: bool) -> dict[str, Any]:
    kind, mapped = str(entry.get("type")), entry.get("message_property_mappings") or {}
    role = mapped.get("role") or entry.get("message_field_role", "role")
    content = mapped.get("content") or entry.get("message_field_content", "content")
    turns = world.messages(parts, role, content, *(("human", "gpt") if role == "from" else ("user", "assistant")))
    if has_no_system:
        turns = [turn for turn in turns if turn[role] != "system"]
    if kind.startswith("alpaca"):
        return {"instruction": parts["prompt"], "input": parts["input"], "output": parts["answer"], "system": "Unread."}
    if kind == "completion":
        return {entry.get("field", "text"): f"{parts['prompt']} {parts['answer']}"}
    if kind == "None":
        ids = [40 + ord(letter) for letter in parts["prompt"] + parts["answer"]]
        return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * 5 + ids[5:]}
    if kind.startswith("bradley_terry"):
        return {
            "system": parts["system"] or "Be fair.",
            "input": parts["prompt"],
            "chosen": parts["answer"],
            "rejected": parts["other"],
        }
    if kind == "chat_template.default":
        pair = {"field_chosen": turns[-1], "field_rejected": turns[-1] | {content: parts["other"]}}
        row = {entry.get(key, key.removeprefix("field_")): value for key, value in pair.items()}
        return row | {entry.get("field_messages", "messages"): turns[:-1]}
    if thinking := entry.get("field_thinking"):
        turns[-1][thinking] = parts["thought"]
    return {entry.get("field_messages", "messages"): turns}


def _factory_rows(entry: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    tags, columns = entry.get("tags", {}), entry.get("columns", {})
    values = {
        "prompt": parts["prompt"],
        "query": parts["input"],
        "response": parts["answer"],
        "kto_tag": parts["is_good"],
    }
    values |= {
        "system": parts["system"],
        "history": parts["history"],
        "chosen": parts["answer"],
        "rejected": parts["other"],
    }
    if entry.get("formatting") != "sharegpt":
        undeclared = {"instruction": parts["prompt"], "input": parts["input"], "output": parts["answer"]}
        undeclared |= {"system": parts["system"], "history": parts["history"]}
        return undeclared | {column: values[part] for part, column in columns.items()}
    names = [tags.get(*each) for each in (("role_tag", "from"), ("content_tag", "value"), ("user_tag", "human"))]
    has_system = "tags" not in entry or "system_tag" in tags
    turns = world.messages(parts if has_system else parts | {"system": ""}, *names, tags.get("assistant_tag", "gpt"))
    values |= {"chosen": turns[-1], "rejected": turns[-1] | {names[1]: parts["other"]}}
    values["messages"] = turns[:-1] if entry.get("ranking") else turns
    return {column: values[part] for part, column in columns.items()}


def _with_rows(case: Case, config: dict[str, Any], folder: Path, count: int) -> None:
    if case.is_axolotl:
        # Both programs cut a long pair to score it, and only ours drops those that are then equal.
        has_long_rows = case.has_long_rows and not config.get("reward_model")
        has_no_system = config.get("chat_template") == "gemma"  # which refuses one
        entries = [*config["datasets"], *config.get("test_datasets", [])]
        for seed, entry in enumerate(entries):
            rows = [_axolotl_rows(entry, parts, has_no_system) for parts in world.exchanges(count, seed, has_long_rows)]
            for key in ("name", "data_files", "revision", "ds_type"):
                entry.pop(key, None)
            # A slice such as train[:20%] is kept, so it gets more rows to cut from.
            rows += [
                _axolotl_rows(entry, parts, has_no_system)
                for parts in world.exchanges(4 * count * ("[" in str(entry.get("split"))) + 1, 99, has_long_rows)
            ][:-1]
            entry["path"] = world.write(folder / f"rows-{seed}.jsonl", rows)
            entry["split"] = re.sub(r"^\w+", "train", entry.get("split") or "train")
        return
    catalogue = {}
    names = [name for key in ("dataset", "eval_dataset") for name in llama_factory_data.names_in(config.get(key))]
    for seed, name in enumerate(names):
        entry = {
            key: value
            for key, value in case.catalogue[name].items()
            if key in ("formatting", "ranking", "columns", "tags")
        }
        world.write(
            folder / f"data/{name}.jsonl",
            [_factory_rows(entry, each) for each in world.exchanges(count, seed, case.has_long_rows)],
        )
        catalogue[name] = entry | {"file_name": f"{name}.jsonl"}
    (folder / "data/dataset_info.json").write_text(json.dumps(catalogue), encoding="utf-8")
    config["dataset_dir"] = str(folder / "data")


def staged(case: Case, root: Path, folder: Path) -> dict[str, Any]:
    """Only sizes shrink: the length limit, and a batch of more than eight rows."""
    config = _without_hardware(case) | {"output_dir": str(folder / "out"), "bf16": False, "fp16": False}
    if case.is_axolotl:
        config |= {"base_model": _model(case, root), "sequence_len": world.MAX_LENGTH, "attn_implementation": "sdpa"}
        config |= {
            "dataset_num_proc": 1,
            "dataloader_num_workers": 0,
            "dataset_prepared_path": str(folder / "prepared"),
        }
        config |= {"eval_sample_packing": False} | ({"min_sample_len": 45} if "min_sample_len" in config else {})
        if config.get("max_steps"):  # as with real data, the epochs alone would take more steps
            config["num_epochs"] = max(config.get("num_epochs", 1), config["max_steps"])
        config |= dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False)
        if isinstance(pattern := config.get("lora_target_modules"), str):  # the tiny model is text alone
            config["lora_target_modules"] = pattern.replace("language_model.", "")
        per_device = "micro_batch_size"
    else:
        config |= {"model_name_or_path": _model(case, root), "cutoff_len": world.MAX_LENGTH}
        config |= {"use_cpu": True, "disable_gradient_checkpointing": True, "report_to": "none"}
        per_device = "per_device_train_batch_size"
    config[per_device] = min(config.get(per_device, 1), 2)
    if "gradient_accumulation_steps" in config:
        config["gradient_accumulation_steps"] = min(config["gradient_accumulation_steps"], _MOST_ROWS_A_STEP // 2)
    _with_rows(case, config, folder, 97)
    return config


def for_losses(case: Case, config: dict[str, Any]) -> dict[str, Any]:
    """Without what is drawn at random, and with a rate at which six steps move the loss."""
    random_or_slow = ("val_", "eval", "early_", "save", "test_datasets", "lora_dropout", "sample_packing")
    random_or_slow += ("num_epochs", "num_train_epochs", "neat_packing", "warmup")
    random_or_slow += ("packing",) if config.get("neat_packing") else ()
    config = {key: value for key, value in config.items() if not key.startswith(random_or_slow)}
    config |= {"max_steps": STEPS, "learning_rate": RATE, "warmup_steps": 2, "logging_steps": 1, "save_strategy": "no"}
    config |= {key: "constant_with_warmup" for key, value in config.items() if value == "constant"}
    if config.get("stage") == "kto":
        # Its baseline is of a micro-batch, with answers from the data set's previous rows. So those are all one step.
        config |= {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1, "max_samples": 6}
    if not case.is_axolotl:
        return config | {"disable_shuffling": True}
    # Axolotl averages the means of its micro-batches, so its loss is the step's own only where there is one.
    config.pop("batch_size", None)
    rows = config["micro_batch_size"] * config.get("gradient_accumulation_steps", 1)
    config |= {"micro_batch_size": rows, "gradient_accumulation_steps": 1}
    if config.get("rl") or config.get("reward_model"):  # it shuffles pairs all the same, so every step has all of them
        config["datasets"] = [config["datasets"][0] | {"split": f"train[:{min(rows, 7)}]"}]
        return config | {"micro_batch_size": min(rows, 7)}
    return config | {"curriculum_sampling": True, "shuffle_merged_datasets": False}
