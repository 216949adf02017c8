"""A result's tokenizer: the base's own files, with only the tokens and the template that training changed.

Saving it through transformers would lose `tokenizer.model`, and write what its earlier versions cannot load.
"""

import json
import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from launcher.results.configs import Settings, editing, read_json
from launcher.results.inputs import Inputs, copy_files

TOKENIZER_FILES = re.compile(
    r"token.*\.(json|py|model.*)|.*\.(model|tiktoken|jinja)|(special_tokens_map|added_tokens|chat_template|tekken)\.json"
    r"|vocab\.(json|txt)|merges\.txt"
)
_SAMPLE = " Two  cafés, 1234 naïve\n\n\tquestions? 日本語 🙂 "
_ONLY_OF_ONE_LOAD = ("backend", "is_local", "local_files_only", "name_or_path")


def behaviour(tokenizer: Any) -> dict[str, Any]:
    """What must be the same in two tokenizers for them to give a model the same input."""
    added = "x".join(sorted(tokenizer.get_added_vocab())[:300])
    return {
        "size": len(tokenizer),
        "tokens for a text": tokenizer(_SAMPLE + added + _SAMPLE)["input_ids"],
        "start token": tokenizer.bos_token_id,
        "end token": tokenizer.eos_token_id,
        "padding token": tokenizer.pad_token_id,
        "chat template": tokenizer.chat_template,
    }


def _set_added_tokens(trained: Any, target: Path, config: Settings) -> None:
    file, backend = target / "tokenizer.json", json.loads(trained.backend_tokenizer.to_str())
    tokens = backend["added_tokens"]
    if file.is_file() and {each["id"] for each in read_json(file)["added_tokens"]} >= {each["id"] for each in tokens}:
        if "backend" not in config:  # transformers 5 leaves out what llama.cpp reads beside a tokenizer.model
            return
    else:
        with editing(file) as saved:
            saved |= {"added_tokens": tokens} if saved else backend
    config["added_tokens_decoder"] = {
        str(each["id"]): {name: value for name, value in each.items() if name != "id"} for each in tokens
    }
    if (target / "added_tokens.json").exists() or any(target.glob("*.model")):
        first = trained.backend_tokenizer.get_vocab_size(with_added_tokens=False)
        with editing(target / "added_tokens.json") as added:
            added |= {each["content"]: each["id"] for each in tokens if each["id"] >= first}


def _set_special_tokens(trained: Any, settings: Settings) -> None:
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        own, wanted = settings.get(name), getattr(trained, name)
        if wanted and wanted != (own["content"] if isinstance(own, dict) else own):
            settings[name] = wanted


def _set_template(trained: Any, target: Path, config: Settings, with_media: bool) -> None:
    file, template = target / "chat_template.jinja", trained.chat_template
    own = file.read_text(encoding="utf-8") if file.is_file() else config.get("chat_template")
    legacy = target / "chat_template.json"  # a processor reads that or the file, and never the tokenizer's config
    of_processor = read_json(legacy).get("chat_template") if legacy.is_file() else own if file.is_file() else None
    if (own == template and (of_processor == template or not with_media)) or isinstance(
        template, dict
    ):  # several are never the recipe's choice
        return
    for stale in (file, target / "chat_template.json", *target.glob("additional_chat_templates/*")):
        stale.unlink(missing_ok=True)
    config.pop("chat_template", None)
    if template:
        file.write_text(template, encoding="utf-8")


def _spell_for_transformers_4(trained: Any, config: Settings) -> None:
    """For files that transformers 5 saved. It reads both spellings."""
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if "backend" in config:  # some classes of version 4 go by these, and not by tokenizer.json
        ids = trained("a")["input_ids"]
        config.setdefault("add_bos_token", ids[0] == trained.bos_token_id)
        config.setdefault("add_eos_token", ids[-1] == trained.eos_token_id)
    for name in _ONLY_OF_ONE_LOAD:
        config.pop(name, None)


def _amend(trained: Any, target: Path, with_media: bool) -> None:
    with editing(target / "tokenizer_config.json") as config:
        _set_added_tokens(trained, target, config)
        _set_special_tokens(trained, config)
        _set_template(trained, target, config, with_media)
        _spell_for_transformers_4(trained, config)
    if (target / "special_tokens_map.json").is_file():
        with editing(target / "special_tokens_map.json") as names:
            _set_special_tokens(trained, names)


def write_tokenizer(inputs: Inputs, target: Path) -> None:
    trained = inputs.tokenizer
    copy_files({name: file for name, file in inputs.files.items() if TOKENIZER_FILES.fullmatch(name)}, target)
    _amend(trained, target, bool(inputs.model.media))
    loaded = AutoTokenizer.from_pretrained(target, trust_remote_code=inputs.model.trust_remote_code)
    if behaviour(loaded) != behaviour(trained) or loaded.get_vocab() != trained.get_vocab():
        # It is another tokenizer than the base's, as a starting adapter's may be.
        for name in ("special_tokens_map.json", "added_tokens.json"):
            (target / name).unlink(missing_ok=True)
        trained.save_pretrained(target)
        _amend(trained, target, bool(inputs.model.media))
