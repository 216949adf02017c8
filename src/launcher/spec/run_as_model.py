"""A run where a model is asked for."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from launcher import migration
from launcher.errors import Refusal, first_line
from launcher.spec.schema import Lora, Spec

STAGES_FILE = "stages.json"
STAGE = "stage:"
"""In front of a stage's name, where another stage needs its result."""
MERGED = "merged"
"""In a run's folder: its adapter merged into its base, for the runs that need that."""
MODEL_KEYS = ("model.name", "model.adapter", "reference", "teacher", "rl.reward")
_ADAPTER_SHAPE = ("r", "alpha", "rslora", "targets", "dora", "also_train", "untie_head", "experts")
_QUANTIZED = ("qlora", "lora_int8")


def stage_folders(root: Path) -> list[Path]:
    """In order. There are none unless it is the folder of a recipe with stages."""
    if not (file := root / STAGES_FILE).is_file():
        return []
    try:
        return [root / name for name in json.loads(file.read_bytes())["stages"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(f"cannot read {file}: {first_line(error)}") from None


def run_folder(name: str | None) -> Path | None:
    """The run that an absolute path names, as its folder or as its `model/`. Stages stand for their last."""
    path = Path(name or "")
    if not path.is_absolute():
        return None
    folder = path.parent if path.name == "model" else path
    folder = (stage_folders(folder) or [folder])[-1]
    return folder if (folder / "plan.json").is_file() else None


def run_behind(name: str | None) -> Path | None:
    """The same, or the run whose export it is."""
    path = Path(name or "")
    return run_folder(str(path.parent.parent) if path.parent.name in (MERGED, "exports") else name)


def saved_keys(run: Path) -> dict[str, Any]:
    try:
        migration.plan(stored := json.loads((run / "plan.json").read_bytes()))
        return dict(stored["spec"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(f"cannot read {run / 'plan.json'}: {first_line(error)}") from None


def adapter_and_base(name: str | None) -> dict[str, Any]:
    """The `model.*` keys that load a run whose result is an adapter. Empty for anything else."""
    run = run_folder(name)
    if run is None or not (run / "model/adapter_config.json").is_file():
        return {}
    model, noted = saved_keys(run)["model"], run / "base_model.txt"  # the note follows a base that has moved
    base = noted.read_text(encoding="utf-8") if noted.is_file() else model["name"]
    return {"name": base, "revision": model["revision"], "adapter": str(run)}


def named_models(spec: Spec) -> Iterator[tuple[str, str]]:
    """Each key that may name a model, with each of its values."""
    for key in MODEL_KEYS:
        value = spec.get(key)
        yield from ((key, name) for name in (value if isinstance(value, tuple) else [value]) if name)


def renamed(spec: Spec, key: str, old: str, new: str) -> Spec:
    value = spec.get(key)
    return spec.replace(
        {key: tuple(new if each == old else each for each in value) if isinstance(value, tuple) else new}
    )


def _spellings(earlier: dict[str, Any]) -> list[dict[str, Any]]:
    """Of one adapter's `lora.*` keys. A run that trains it on lists the layers that `all-linear` once stood for."""
    defaults, found, seen = Lora().model_dump(mode="json"), [earlier], set()
    while (run := run_folder(found[-1]["model"]["adapter"])) and run not in seen:
        seen.add(run)
        found.append(saved_keys(run))
    return [defaults | each["lora"] for each in found]


def going_on_from(spec: Spec, earlier: dict[str, Any], given: Collection[str]) -> Spec:
    """With what it takes over from the run that `model.name` stands for, and with `model.merge` decided.

    `earlier` are that run's keys, and `given` those that this recipe or its command line sets.
    """
    if "template_args" in earlier["model"]:
        spec = spec.replace({"model.template_args": earlier["model"]["template_args"] | spec.model.template_args})
    if earlier["method"] == "full":
        return spec
    own, spellings = spec.lora.model_dump(mode="json"), _spellings(earlier)
    other = [name for name in _ADAPTER_SHAPE if f"lora.{name}" in given]
    other = [f"lora.{name}" for name in other if all(own[name] != each[name] for each in spellings)]
    # An adapter was fitted to its base as that was rounded, and only merging keeps the rounding.
    if spec.method == "full" or (earlier["method"] in _QUANTIZED and spec.method != earlier["method"]):
        other.append(f"method={spec.method}")
    as_stored = earlier["model"]["as_stored"] if earlier["method"] == "qlora" else spec.model.as_stored
    if "model.as_stored" in given and as_stored != spec.model.as_stored:
        other.append("model.as_stored")
    if other and spec.model.merge is False:
        raise Refusal(f"model.merge=false trains the run's adapter on, and {other[0]} asks for something else.")
    if other or spec.model.merge is True:
        return spec.replace({"model.merge": True})
    lora = Lora.model_validate_json(json.dumps(spellings[0]))
    return spec.replace(
        {"model.merge": False, "model.as_stored": as_stored}
        | {f"lora.{name}": getattr(lora, name) for name in _ADAPTER_SHAPE}
    )
