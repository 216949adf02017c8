"""A finished run where a model is asked for."""

import json
from pathlib import Path
from typing import Any

from launcher.errors import Refusal, first_line


def run_folder(name: str | None) -> Path | None:
    """The run that an absolute path names, as its folder or as its `model/`."""
    path = Path(name or "")
    folder = path.parent if path.name == "model" else path
    return folder if path.is_absolute() and (folder / "plan.json").is_file() else None


def saved_keys(run: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((run / "plan.json").read_bytes())["spec"])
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
