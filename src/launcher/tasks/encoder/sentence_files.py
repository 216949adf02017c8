"""The files that make a result a sentence-transformers model. They are spelled as all its versions read them."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from launcher.models.embedding import MODULES, OF_TRANSFORMER, POOLINGS, SETTINGS
from launcher.results.configs import editing
from launcher.tasks.encoder.model import EncoderModel

_OF_DENSE = ("in_features", "out_features", "bias", "activation_function")


def _write(file: Path, content: Any) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_sentence_files(model: EncoderModel, tokenizer: Any, max_length: int, target: Path) -> None:
    embedder, folders = model.embedder, {"": "Transformer", "1_Pooling": "Pooling"}
    assert embedder
    pooling: dict[str, Any] = {flag: mode in embedder.poolings for mode, flag in POOLINGS.items()}
    if embedder.poolings != tuple(mode for mode in POOLINGS if mode in embedder.poolings):  # the flags have no order
        pooling = {"pooling_mode": embedder.poolings}
    width = model.policy.config.get_text_config().hidden_size
    _write(
        target / "1_Pooling/config.json",
        {"word_embedding_dimension": width, **pooling, "include_prompt": embedder.pools_prompt},
    )
    for own, layer in model.dense.items():
        folders[folder := f"{len(folders)}_Dense"] = "Dense"
        _write(target / folder / "config.json", {k: v for k, v in embedder.dense[own].items() if k in _OF_DENSE})
        save_file(layer.state_dict(), target / folder / "model.safetensors")
    if embedder.normalises:
        folders[f"{len(folders)}_Normalize"] = "Normalize"
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(folders.items())
    ]
    _write(target / MODULES, modules)
    longest = max(max_length, embedder.max_length or 0)
    _write(target / OF_TRANSFORMER, {"max_seq_length": longest, "do_lower_case": embedder.lowers_case})
    prompts = (embedder.settings.get("prompts") or {}) | {
        "query": embedder.query_prompt,
        "document": embedder.document_prompt,
    }
    default = embedder.settings.get("default_prompt_name")
    _write(target / SETTINGS, {"prompts": prompts, "default_prompt_name": default, "similarity_fn_name": "cosine"})
    with editing(target / "tokenizer_config.json") as config:
        config["padding_side"] = "right"  # on the left, it would move a decoder's positions
        if tokenizer.pad_token is None:
            config["pad_token"] = tokenizer.eos_token
