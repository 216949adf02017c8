"""Axolotl's data sets, prompt layouts and tokens."""

from dataclasses import replace
from typing import Any

from launcher.importer import layouts, media, trainer
from launcher.importer.translation import FROM_MODEL, KERNELS, Translation

TEMPLATES = {
    "chatml": layouts.CHATML,
    "falcon_h1": replace(layouts.CHATML, starts_with_bos=True),
    "qwen_25": layouts.QWEN_2,
    "llama3": replace(layouts.LLAMA_3, trims=True),
    "phi_3": replace(layouts.PHI_3, starts_with_bos=True),
    **dict.fromkeys(("gemma", "gemma3", "gemma3n"), replace(layouts.GEMMA, trims=True)),
    **dict.fromkeys(("gemma4", "gemma4_unified"), replace(layouts.GEMMA_4, trims=True)),
    "cohere": replace(layouts.COHERE, trims=True),
    "deepseek_v2": replace(layouts.DEEPSEEK_3, system=("", "\n\n")),
}
_ALPACA = {
    "alpaca": "alpaca",
    "alpaca:chat": layouts.alpaca_variant(("SYSTEM: ", "\n"), ("USER: ", "\nASSISTANT:"), "\n", "\nASSISTANT:"),
    "alpaca:phi": layouts.alpaca_variant(
        ("<|system|>\n", "<|end|>\n"), ("<|user|>\n", "<|end|>\n<|assistant|>\n"), "<|end|>", "<|assistant|>"
    ),
}
_WHERE = {"name": "config", "split": "split", "revision": "revision"}
_MESSAGES = {"field_messages": "messages_field"}
_MESSAGES |= {"message_field_role": "role_field", "message_field_content": "content_field"}
_PAIR = {"field_chosen": "chosen_field", "field_rejected": "rejected_field"}
_PAIR_DEFAULTS = {"chosen_field": "chosen", "rejected_field": "rejected"}
# For each objective and type: from its keys to ours, the fields that it reads by default, and those it reads besides.
_TYPES: dict[tuple[str, str], tuple[dict[str, str], dict[str, str], list[str]]] = {
    **{("sft", kind): ({}, {"response_field": "output"}, ["instruction", "input"]) for kind in _ALPACA},
    ("sft", "None"): ({}, {}, ["input_ids", "attention_mask", "labels"]),
    ("sft", "completion"): ({"field": "text_field"}, {"text_field": "text"}, []),
    ("sft", "chat_template"): (
        _MESSAGES | {"field_thinking": "reasoning_field"},
        {"messages_field": "messages"},
        ["system", "tools"],
    ),
    ("dpo", "chat_template.default"): (_MESSAGES | _PAIR, {"messages_field": "messages"} | _PAIR_DEFAULTS, []),
    ("grpo", "None"): ({}, {"prompt_field": "prompt"}, []),
    ("reward", "bradley_terry.chat_template"): ({}, {"prompt_field": "input"} | _PAIR_DEFAULTS, ["system"]),
}
_GUESSED = {"text_column": "text_field", "field_instruction": "prompt_field", "field_output": "response_field"}
_GUESSED |= {"field_prompt": "prompt_field", "field": "text_field"} | _MESSAGES | _PAIR
_AS_WE_DO = (("roles_to_train", ["assistant"]), ("train_on_eos", "turn"), ("train_on_eot", "turn"))
_MEDIA = ("images", "image", "audio")
_NO_EFFECT = ("ds_type", "template_thinking_key")  # the template's own key is found by trying


def _where(found: Translation, entry: dict[str, Any]) -> dict[str, Any]:
    path, files = entry.pop("path", None), entry.pop("data_files", [])
    files = [files] if isinstance(files, str) else files
    if not isinstance(files, list):
        found.lack("datasets.data_files", files, "List the files of one split in data.files")
        files = []
    source = {"path": path, "files": files} | {ours: entry.pop(theirs, None) for theirs, ours in _WHERE.items()}
    is_local = path in ("json", "csv", "parquet", "text") or bool(found.beside(str(path)))
    if files and is_local:  # these are paths of their own, not inside `path`
        source |= {"path": files[0], "files": []} if len(files) == 1 else {"path": "./"}
    return source


def _source(found: Translation, given: Any) -> tuple[dict[str, Any], str]:
    """And its type."""
    entry = given if isinstance(given, dict) else {"path": given}
    entry = {name: value for name, value in entry.items() if value is not None}
    source, kind = _where(found, entry), entry.pop("type", None)
    known = _TYPES.get((found.recipe.get("objective", "sft"), str(kind)))
    if known:
        names, defaults, besides = known
    elif found.recipe.get("objective") == "grpo":
        found.lack("datasets.type", kind, "That code is not run. See rl.system_prompt, or save the rows that it makes")
        names, defaults, besides = {}, {}, []
    else:
        found.lack("datasets.type", kind, "The fields are laid out by the chat template. Check them with `launch data`")
        names, defaults, besides = _GUESSED, {}, []
        source |= {names[name]: each for name, each in kind.items() if name in names} if isinstance(kind, dict) else {}
    source |= defaults | {ours: entry.pop(theirs) for theirs, ours in names.items() if theirs in entry}
    if isinstance(mapped := entry.get("message_property_mappings"), dict) and mapped.keys() <= {"role", "content"}:
        source |= {f"{part}_field": field for part, field in entry.pop("message_property_mappings").items()}
    if isinstance(roles := entry.get("roles"), dict) and all(isinstance(each, list) for each in roles.values()):
        source["roles"] = [
            f"{name}:{role}" for role, some in entry.pop("roles").items() for name in some if name != role
        ]
    if besides or "chosen_field" in defaults:
        source["only_fields"] = [*besides, *(source[name] for name in defaults), *(_MEDIA if found.has_media else ())]
    for name, value in entry.items():
        if name not in _NO_EFFECT and (name, value) not in _AS_WE_DO:
            found.lack(f"datasets.{name}", value)
    return {name: value for name, value in source.items() if value}, str(kind)


def _layout(found: Translation, kinds: set[str]) -> None:
    name, jinja = found.take("chat_template", kind=str), found.take("chat_template_jinja", kind=str)
    if alpaca := min(kinds & _ALPACA.keys(), default=None):
        found.set("model.chat_template", _ALPACA[alpaca])
        found.set("data.tokenise_apart", True)
        if others := kinds - {alpaca, "completion"}:
            found.lack("datasets.type", sorted(others), "A run has one layout, and the recipe uses Alpaca's for all")
    elif jinja and name in (None, "jinja"):
        found.set("model.chat_template", jinja if "{" in jinja else str(found.beside(jinja) or jinja))
    elif found.has_media:
        found.notes.append(media.OWN_TEMPLATE)
    elif name in TEMPLATES:
        found.set("model.chat_template", TEMPLATES[name].template())
        found.notes.append(layouts.NOTE.format(name))
    elif name not in (None, "tokenizer_default") and kinds != {"completion"}:
        found.lack("chat_template", name, "The tokenizer's own is used, and each turn follows its own inference prompt")
    found.derive(FROM_MODEL)
    found.carry({"chat_template_kwargs": "model.template_args"}, dict)


def _lengths(found: Translation) -> None:
    found.set("data.max_length", found.take("sequence_len", 512, int))
    found.carry({"min_sample_len": "data.min_length"}, int)
    found.carry({"dataset_exact_deduplication": "data.deduplicate"}, bool)
    choices = {"drop": "drop", "truncate": "cut", "raise": "refuse"}
    if (excess := found.take("excess_length_strategy", "drop", str)) not in choices:
        found.lack("excess_length_strategy", excess)
    found.set("data.too_long", "cut" if found.recipe.get("objective") == "reward" else choices.get(excess, "drop"))


def carry_data(found: Translation) -> None:
    entries = found.take("datasets", kind=list)
    if not entries and (entries := found.take("pretraining_dataset", [], (list, str))):
        found.lack("pretraining_dataset", entries, f"It streams. {trainer.ADVICE['streaming']}")
    read = [_source(found, entry) for entry in (entries if isinstance(entries, list) else [entries])]
    sources, kinds = [source for source, _ in read], {kind for _, kind in read}
    if not sources:
        found.notes.append("It names no data. Set data.path.")
    trainer.carry_sources(found, sources)
    if tests := found.take("test_datasets", [], list):
        source, kind = _source(found, tests[0])
        trainer.carry_evaluation(found, source, sources)
        kinds.add(kind)
        if tests[1:]:
            found.lack("test_datasets", tests[1:], "Only the first is used")
    if not tests or found.left.get("val_set_size"):
        trainer.carry_held_out(found, "val_set_size")
    found.take("val_set_size")
    _lengths(found)
    _layout(found, kinds)
    found.set("data.windows", "apart" if "completion" in kinds else None)
    if (trains_inputs := found.take("train_on_inputs", False, bool)) and "chat_template" in kinds:
        found.lack("train_on_inputs", True, "The recipe also trains what the template writes between the turns")
    found.set("data.train_on", "all" if trains_inputs and "objective" not in found.recipe else None)
    if in_order := "objective" not in found.recipe and found.take("curriculum_sampling", False, bool):
        found.take("sample_packing_sequentially")  # as our steps are filled
        if found.take("shuffle_merged_datasets", True, bool) and sources[1:]:  # it then shuffles them once
            found.lack("curriculum_sampling", True, "The recipe keeps the data sets in order")
    found.set("train.shuffle", False if in_order else None)


def carry_tokens(found: Translation) -> None:
    special = dict(found.take("special_tokens", {}, dict))
    special.pop("pad_token", None)  # nothing is padded with a token that counts
    if not special:
        found.derive(KERNELS)
    added = special.pop("additional_special_tokens", None) or []
    for name, token in special.items():
        if name in ("bos_token", "eos_token", "unk_token"):
            found.set(f"model.{name}", token)
        else:
            found.lack(f"special_tokens.{name}", token)
    # Axolotl adds those that the tokenizer lacks, wherever their embeddings are trained.
    if found.recipe["method"] == "full" or found.recipe.get("lora.untie_head"):
        added = [*(special[name] for name in special if f"model.{name}" in found.recipe), *added]
    found.set("model.add_tokens", list(dict.fromkeys(filter(None, added))) or None)
    if found.take("resize_token_embeddings_to_32x", False, bool):
        found.set("model.vocabulary_multiple", 32)
    if isinstance(words := found.take("tokens", [], (list, dict)), dict):
        found.lack("tokens", words, "Axolotl takes a list here. These belong under special_tokens")
    else:
        found.set("model.add_words", words or None)
