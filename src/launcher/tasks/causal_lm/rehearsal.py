"""What stands in for the model and the data in `launch rehearse`."""

import json
from pathlib import Path
from typing import Any

import torch

from launcher import shipped
from launcher.data.facts import prepare_data
from launcher.data.formats import row_format_of
from launcher.data.stream.listing import is_streamed
from launcher.errors import Refusal
from launcher.models import hub
from launcher.models.changes import with_changes
from launcher.models.config import find_config
from launcher.models.loading.load import build
from launcher.models.shrink import shrink
from launcher.models.tokenizer import byte_tokenizer, load_tokenizer
from launcher.plan.schema import Plan
from launcher.spec.schema import Spec
from launcher.tasks.causal_lm.online import try_rewards
from launcher.units import parameters

_CHECKED_ROWS, _WINDOW = 1000, 16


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
        data, corpus = prepare_data(
            spec.replace(
                {"eval.size": "auto", "eval.keep_apart": False, "checkpoint.keep_best": False}
                | ({} if is_streamed(spec) else {"data.limit": limit})
            ),
            tokenizer,
        )
    except Refusal as refusal:
        if not refusal.problem.startswith("cannot load the data set") or any(
            hub.is_local(shipped.data_path(each.path or "")) for each in spec.data.entries
        ):
            raise
        return f"The data was not checked: {refusal.problem}"
    if spec.chosen_objective.is_judged_by_reward:
        try_rewards(spec, corpus)
    return " ".join([f"Checked the data's first rows with the real tokenizer: {'; '.join(data.notes)}.", *data.notices])


def stand_ins(plan: Plan, folder: Path) -> tuple[dict[str, Any], list[str]]:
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
    row_format = row_format_of(spec)
    rows = [{**row, **row_format.made_up_fields(number)} for number, row in enumerate(rows)]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    text = config.get_text_config()
    notes.append(
        f"The model is a {config.model_type} with {text.num_hidden_layers} layers, "
        f"{parameters(model.num_parameters())} random "
        "weights and a byte tokenizer, trained on made-up rows."
    )
    if spec.model.adapter or spec.frozen_model:
        notes.append("The starting adapter is a new one, and the reference is the same small model.")
    if spec.model.media:
        notes.append("The made-up rows are text, so no tower runs.")
    if spec.model.train_only:
        notes.append("Only its last block is trained, in place of model.train_only.")
    kept = {"train_only": ("last:1",) if spec.model.train_only else ()}
    kept |= {key: getattr(spec.model, key) for key in ("add_tokens", "dropout", "router_loss", "trust_remote_code")}
    sampling: dict[str, Any] = {}
    if spec.chosen_objective.sampling:
        notes.append("The built-in engine samples 4 tokens, with no tools or environment, and any reward is `exact`.")
        rewards = {"reward": ("exact",), "group_size": 2} if spec.chosen_objective.is_judged_by_reward else {}
        sampling = {"rl": {**rewards, "max_tokens": 4, "loss": spec.get("rl.loss"), "updates": spec.get("rl.updates")}}
    return {
        **sampling,
        "teacher": spec.teacher and str(folder / "model"),
        "model": {**kept, "name": str(folder / "model")},
        "reference": spec.reference and str(folder / "model"),
        "data": {"path": str(folder / "data.jsonl"), "max_length": 32, "too_long": "cut"},
        "eval": {"size": 2},
        "memory.micro_batch_tokens": 16,
    }, notes
