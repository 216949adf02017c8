"""LLaMA-Factory's data sets, which `dataset_info.json` names, and its templates."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.decoding import open_text
from launcher.errors import Refusal, first_line
from launcher.importer import layouts, media, trainer
from launcher.importer.translation import Translation

TEMPLATES = {
    **dict.fromkeys(("chatml", "qwen3_nothink", "qwen3_vl_nothink", "qwen3_5_nothink"), layouts.CHATML),
    **dict.fromkeys(("qwen3", "qwen3_vl", "qwen3_5"), layouts.QWEN_3),
    **dict.fromkeys(("gemma", "gemma3"), layouts.GEMMA),
    **{"qwen": layouts.QWEN_2, "llama3": layouts.LLAMA_3, "phi": layouts.PHI_3, "deepseek3": layouts.DEEPSEEK_3},
}
_KEYS = {part: f"{part}_field" for part in ("prompt", "response", "messages", "chosen", "rejected")}
_KEYS |= {"query": "context_field", "kto_tag": "label_field", "images": "image_field", "audios": "audio_field"}
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
_FOUND_BY_NAME = ("system", "history", "tools")
_ROLES = {"user_tag": "user", "assistant_tag": "assistant", "system_tag": "system", "observation_tag": "tool"}
_READ = {"hf_hub_url", "ms_hub_url", "om_hub_url", "file_name", "subset", "split", "columns", "tags", "ranking"}


@dataclass(frozen=True)
class _Catalogue:
    folder: Path
    entries: dict[str, Any]


def names_in(value: Any) -> list[str]:
    return [str(each).strip() for each in (value if isinstance(value, list) else str(value or "").split(",")) if each]


def _catalogue(found: Translation) -> _Catalogue:
    folder = found.take("dataset_dir", "data", str)
    if not (file := found.beside(f"{folder}/dataset_info.json")):
        return _Catalogue(Path(), {})
    try:
        with open_text(file) as text:
            return _Catalogue(file.parent, dict(json.load(text)))
    except (ValueError, TypeError) as error:
        raise Refusal(f"cannot read {file}: {first_line(error)}") from None


def _fields(found: Translation, name: str, entry: dict[str, Any], is_text: bool) -> dict[str, Any]:
    """It reads only the columns that are declared, or Alpaca's three if none is."""
    is_chat = entry.get("formatting", "alpaca") == "sharegpt"
    usual = {"messages": "conversations"} if is_chat else _ALPACA
    columns = {part: field for part, field in dict(entry.get("columns") or usual).items() if field}
    if is_text:
        return {"text_field": columns.get("prompt", "instruction")}
    source: dict[str, Any] = {"only_fields": list(columns.values())}
    # A history is found only beside a prompt that is found by its name too.
    is_found = columns.get("prompt") == "instruction" and columns.get("query", "input") == "input"
    for part, field in columns.items():
        if is_found and part in ("prompt", "query"):
            continue
        if part == "videos":
            found.lack(f"{name}.columns.videos", field, "Video cannot be trained, and such rows are refused")
        elif part in _KEYS:
            source[_KEYS[part]] = field
        elif part not in _FOUND_BY_NAME or field != part or (part == "history" and not is_found):
            found.lack(f"{name}.columns.{part}", field)
    return source


def _source(found: Translation, name: str, catalogue: _Catalogue, is_text: bool) -> dict[str, Any]:
    entry = catalogue.entries.get(name)
    if not (isinstance(entry, dict) and (entry.get("hf_hub_url") or entry.get("file_name"))):
        found.lack("dataset", name, "No dataset_info.json at hand says where it is. Put its file in place of the name")
        return {"path": name}
    source = {"path": entry.get("hf_hub_url") or str(catalogue.folder / entry["file_name"])}
    source |= {"config": entry.get("subset"), "split": entry.get("split")} | _fields(found, name, entry, is_text)
    if source.get("image_field") or source.get("audio_field"):
        found.has_media, folder = True, found.left.get("media_dir")
        source["media_dir"] = str(found.beside(str(folder)) or folder if folder else catalogue.folder)
    tags = entry.get("tags") or {}
    source |= {"role_field": tags.get("role_tag"), "content_field": tags.get("content_tag")}
    source["roles"] = [f"{tags[tag]}:{role}" for tag, role in _ROLES.items() if tags.get(tag, role) != role]
    for key, value in entry.items():
        if key not in _READ and (key, value) not in (("formatting", "alpaca"), ("formatting", "sharegpt")):
            found.lack(f"{name}.{key}", value)
    return {key: value for key, value in source.items() if value}


def _layout(found: Translation, is_text: bool) -> None:
    name = found.take("template", kind=str)
    if found.has_media:
        found.notes.append(media.OWN_TEMPLATE)
        return found.set("data.train_after_end", (name in TEMPLATES and TEMPLATES[name].has_text_after_end) or None)
    if name not in TEMPLATES:
        if name or not is_text:
            found.lack("template", name, "The tokenizer's own is used. If it has none, set model.chat_template")
        return
    layout = TEMPLATES[name]
    if is_text:  # only its end token matters
        return found.set("model.eos_token", "<|end_of_text|>" if name == "llama3" else layout.end_token)
    found.set("model.chat_template", layout.template())
    found.set("model.eos_token", layout.end_token)
    found.set("data.train_after_end", layout.has_text_after_end or None)
    found.notes.append(layouts.NOTE.format(name))


def carry_data(found: Translation, is_text: bool) -> None:
    catalogue = _catalogue(found)
    sources = [_source(found, name, catalogue, is_text) for name in names_in(found.take("dataset"))]
    trainer.carry_sources(found, sources)
    if evaluated := names_in(found.take("eval_dataset")):
        trainer.carry_evaluation(found, _source(found, evaluated[0], catalogue, is_text), sources)
        if evaluated[1:]:
            found.lack("eval_dataset", evaluated[1:], "Only the first is used")
    else:
        trainer.carry_held_out(found, "val_size")
    if found.has_media and found.take("media_dir"):
        found.set("data.media_dir", None)
    found.set("data.max_length", found.take("cutoff_len", 2048, int))
    found.carry({"max_samples": "data.limit"}, int)
    _layout(found, is_text)
    found.set("train.shuffle", False if found.take("disable_shuffling", False, bool) else None)
    if is_text:
        return
    found.recipe |= {"data.too_long": "shorten", "data.tokenise_apart": True, "data.context_on_next_line": True}
    everything, last = found.take("train_on_prompt", False, bool), found.take("mask_history", False, bool)
    has_history = any("history" in source.get("only_fields", ()) for source in sources)
    found.set("data.train_on", "all" if everything else "last" if last else "history" if has_history else None)
    if (everything or last) and (has_history or any("messages_field" in source for source in sources)):
        found.recipe["data.too_long"] = "refuse"
        found.notes.append(
            "It shortens a long dialogue turn by turn. The recipe refuses one, unless data.too_long is set."
        )
