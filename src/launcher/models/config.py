"""A model's config, as training uses it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from transformers import AutoConfig

from launcher import shipped
from launcher.errors import Refusal, first_line
from launcher.models import hub
from launcher.models.changes import with_changes
from launcher.models.loading.prequantized import stored_format
from launcher.spec.schema import Model

_RANDOMNESS = re.compile(r"dropout|pdrop|layerdrop|jitter|drop_path")


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # configs validate themselves, each in its own way
        if "trust_remote_code" in str(error):
            raise Refusal(
                f"the model in {folder} needs its own Python code to load.",
                "Read that code, and if you trust it, add model.trust_remote_code=true.",
            ) from None
        raise Refusal(f"cannot read {folder / 'config.json'}: {first_line(error)}") from None
    stored_format(config)
    return config


def shipped_config(name: str) -> Any | None:
    shapes = yaml.safe_load((shipped.CONF / "architectures.yaml").read_text(encoding="utf-8")).get(name)
    return shapes and AutoConfig.for_model(**shapes)


def find_config(name: str, revision: str | None, trust_remote_code: bool) -> tuple[Any, bool]:
    """The config, offline where possible, and whether it is the model's own rather than a shipped shape."""
    path = None if hub.is_local(name) else hub.cached_file(name, revision, "config.json")
    if path is None and (config := shipped_config(name)):
        return config, False
    path = path or hub.get_file(name, revision, "config.json")
    folder = hub.snapshot(name, revision, weights=False) if trust_remote_code else path.parent
    return read_config(folder, trust_remote_code), True


def parts(config: Any) -> Iterator[Any]:
    """The config and those nested in it."""
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from parts(inner)


def random_settings(config: Any) -> list[tuple[Any, str]]:
    return [
        (part, name)
        for part in parts(config)
        for name, value in vars(part).items()
        if _RANDOMNESS.search(name) and isinstance(value, float) and value > 0
    ]


def for_training(config: Any, model: Model) -> Any:
    config = with_changes(config, model.config)
    for part, name in [] if model.dropout else random_settings(config):
        setattr(part, name, 0.0)
    if hasattr(text := config.get_text_config(), "output_router_logits"):
        text.output_router_logits = False
    return config
