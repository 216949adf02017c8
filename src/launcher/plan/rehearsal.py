"""A plan's strategy, method and precision, staged on CPU processes with a shrunken model."""

import json
from pathlib import Path
from typing import Any

import torch

from launcher import shipped
from launcher.data.facts import prepare_data
from launcher.errors import Refusal
from launcher.models import hub
from launcher.models.changes import with_changes
from launcher.models.config import find_config
from launcher.models.load import build
from launcher.models.shrink import shrink
from launcher.models.tokenizer import byte_tokenizer, load_tokenizer
from launcher.plan.schema import Plan
from launcher.spec.schema import Spec
from launcher.units import parameters

_STEPS, _BATCH, _CHECKED_ROWS, _WINDOW = 3, 4, 1000, 16


def _check_data(spec: Spec) -> str:
    """A fault in local data is refused. What is on a hub that cannot be reached is only reported."""
    try:
        tokenizer = load_tokenizer(spec.model)
    except Refusal as refusal:
        if hub.is_local(spec.model.name or "") or hub.cached_file(
            spec.model.name or "", spec.model.revision, "config.json"
        ):
            raise
        return f"The data was not checked, for lack of the tokenizer: {refusal.problem}"
    limit = min(spec.data.limit or _CHECKED_ROWS, _CHECKED_ROWS)
    try:
        data, _ = prepare_data(
            spec.replace(
                {"data.limit": limit, "eval.size": "auto", "eval.keep_apart": False, "checkpoint.keep_best": False}
            ),
            tokenizer,
        )
    except Refusal as refusal:
        if not refusal.problem.startswith("cannot load the data set") or any(
            hub.is_local(shipped.data_path(each.path or "")) for each in spec.data.entries
        ):
            raise
        return f"The data was not checked: {refusal.problem}"
    return " ".join([f"Checked the data's first rows with the real tokenizer: {'; '.join(data.notes)}.", *data.notices])


def language_stand_ins(plan: Plan, folder: Path) -> tuple[dict[str, Any], list[str]]:
    spec, trusted = plan.spec, plan.spec.model.trust_remote_code
    notes, tokenizer = [_check_data(spec)], byte_tokenizer()
    whole = with_changes(find_config(spec.model.name or "", spec.model.revision, trusted)[0], spec.model.config)
    config = shrink(whole, trusted, len(tokenizer), _WINDOW)
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        setattr(config.get_text_config(), name, getattr(tokenizer, name))
    torch.manual_seed(0)
    model = build(config, torch.float32, trusted)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    rows = [
        {"prompt": f"{n} + {n}?", "response": f"{2 * n}", "chosen": f"{2 * n}", "rejected": "No."}
        for n in range(0, 2000, 97)
    ]
    if (objective := spec.chosen_objective).labels:
        labels = objective.named_classes or ("true", "false")
        rows = [row | {"label": labels[index % len(labels)]} for index, row in enumerate(rows)]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    text = config.get_text_config()
    notes.append(
        f"The model is a {config.model_type} with {text.num_hidden_layers} layers, "
        f"{parameters(model.num_parameters())} random "
        "weights and a byte tokenizer, trained on made-up rows."
    )
    if spec.model.adapter or spec.reference:
        notes.append("The starting adapter is a new one, and the reference is the same small model.")
    if spec.model.train_only:
        notes.append("Only its last block is trained, in place of model.train_only.")
    kept = {"train_only": ("last:1",) if spec.model.train_only else ()}
    kept |= {key: getattr(spec.model, key) for key in ("add_tokens", "dropout", "router_loss", "trust_remote_code")}
    return {
        "model": {**kept, "name": str(folder / "model")},
        "reference": spec.reference and str(folder / "model"),
        "data": {"path": str(folder / "data.jsonl"), "max_length": 32, "too_long": "cut"},
        "eval": {"size": 2},
        "memory.micro_batch_tokens": 16,
    }, notes


def stage(plan: Plan, folder: Path, changes: dict[str, Any], notes: list[str]) -> tuple[Spec, list[str]]:
    """The spec to rehearse with, and what was shrunk or replaced for it, beginning with the task's own stand-ins."""
    spec, ranks = plan.spec, 4 if plan.mesh.is_hybrid else min(plan.world_size, 2)
    notes.append(
        f"{_STEPS} steps of {_BATCH} examples run on {ranks} CPU {'processes' if ranks > 1 else 'process'} instead of "
        f"{plan.world_size} "
        f"{plan.device_type.upper()} {'ranks' if plan.world_size > 1 else 'rank'}: {plan.strategy}, {spec.method}, "
        f"{plan.precision}, offload {plan.offload}."
    )
    if spec.trackers:
        notes.append(f"Nothing is sent to {' or '.join(spec.trackers)}.")
    changes |= {
        "output_dir": str(folder / "run"),
        "hardware": {"device_type": "cpu", "devices_per_node": ranks, "cache_dir": str(folder / "cache")},
        "trackers": (),
        "strategy": plan.strategy,
        "precision": plan.precision,
        "offload": plan.offload,
        "memory.activation_checkpointing": plan.checkpointed_blocks > 0,
        "memory.activation_offload": plan.offloaded_blocks > 0,
        "memory.tiled_mlp": plan.tiled_mlp,
        "speed.fused": spec.speed.fused and "auto",  # the CPU's kernels would say nothing of a card's
        "parallel.context": min(plan.context_size, 2),
        "checkpoint": {"every": "2steps"},
        **{
            "train.steps": _STEPS,
            "train.epochs": None,
            "train.global_batch_size": _BATCH,
            "train.global_batch_tokens": None,
        },
    }
    return spec.replace(changes), notes
