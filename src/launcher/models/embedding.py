"""What turns a model's hidden states into one vector, as its sentence-transformers files say."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.errors import Refusal, first_line
from launcher.models import hub
from launcher.spec.schema import Model, Spec

POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""In the order in which several are joined, with the names that all versions of sentence-transformers read."""
MODULES, SETTINGS, OF_TRANSFORMER = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"


@dataclass(frozen=True)
class Embedder:
    """A base that is no embedding model yet has the defaults."""

    poolings: tuple[str, ...]
    pools_prompt: bool = True
    dense: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The settings of each linear layer behind the pooling, by its folder."""
    normalises: bool = True
    query_prompt: str = ""
    document_prompt: str = ""
    lowers_case: bool = False
    max_length: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """The base's own, such as its other prompts."""

    def for_tokens(self) -> list[Any]:
        """All of it that decides a text's tokens."""
        return [self.query_prompt, self.document_prompt, self.pools_prompt, self.lowers_case]


def _read(model: Model, name: str) -> Any:
    path = None if hub.is_local(model.name or "") else hub.cached_file(model.name or "", model.revision, name)
    path = path or hub.get_file(model.name or "", model.revision, name)
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Refusal(f"cannot read {path}: {first_line(error)}", "Download or copy it again.") from None


def _has(model: Model, file: str) -> bool:
    """A cache that another program has filled may lack a file that the model has."""
    name = model.name or ""
    if hub.is_local(name):
        return (hub.local_folder(name) / file).is_file()
    return bool(hub.cached_file(name, model.revision, file)) or not hub.is_known_to_lack(name, model.revision, file)


def _of_base(model: Model) -> Embedder:
    modules = _read(model, MODULES)
    kinds = [each["type"].rpartition(".")[2] for each in modules]
    is_stock = all(each["type"].startswith("sentence_transformers.") for each in modules) and not modules[0]["path"]
    after = kinds[2:-1] if kinds[-1] == "Normalize" else kinds[2:]
    if not is_stock or kinds[:2] != ["Transformer", "Pooling"] or set(after) - {"Dense"}:
        raise Refusal(
            f"{model.name} is made of {', '.join(kinds)}.",
            "What can be trained is a Transformer in the model's own folder, then Pooling, any Dense, and Normalize.",
        )
    pooling, *dense = (_read(model, f"{each['path']}/config.json") for each in modules[1 : 2 + len(after)])
    named = pooling.get("pooling_mode") or [mode for mode, flag in POOLINGS.items() if pooling.get(flag)] or "mean"
    settings, own = (
        _read(model, name) if _has(model, name) else dict[str, Any]() for name in (SETTINGS, OF_TRANSFORMER)
    )
    if "message" in own.get("modality_config", ()):
        raise Refusal(
            f"{model.name} embeds texts through its chat template, and here they would be trained without it."
        )
    prompts = settings.get("prompts") or {}
    default = prompts.get(settings.get("default_prompt_name"), "")
    return Embedder(
        poolings=(named,) if isinstance(named, str) else tuple(named),
        pools_prompt=pooling.get("include_prompt", True),
        dense={module["path"]: each for module, each in zip(modules[2:], dense, strict=False)},
        normalises=kinds[-1] == "Normalize",
        query_prompt=prompts.get("query") or default,
        document_prompt=next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), default),
        lowers_case=own.get("do_lower_case", False),
        max_length=own.get("max_seq_length"),
        settings=settings,
    )


def embedder_of(spec: Spec) -> Embedder:
    """The base's, with what the recipe changes."""
    from launcher.models.config import find_config

    model = spec.model
    is_fetched = find_config(model.name or "", model.revision, model.trust_remote_code)[1]
    new = Embedder(("mean",) if model.family in ("encoder", "encoder_decoder") else ("lasttoken",))
    own = _of_base(model) if is_fetched and _has(model, MODULES) else new
    changes = {name: spec.get(f"embed.{name}") for name in ("query_prompt", "document_prompt")}
    changes["poolings"] = None if spec.get("embed.pooling") == "auto" else (spec.get("embed.pooling"),)
    return Embedder(**vars(own) | {name: value for name, value in changes.items() if value is not None})


def dense_weights(model: Model, folder: str) -> Path:
    name = "model.safetensors" if _has(model, f"{folder}/model.safetensors") else "pytorch_model.bin"
    return hub.get_file(model.name or "", model.revision, f"{folder}/{name}")
