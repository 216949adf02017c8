"""What earlier releases stored, brought into today's form as it is read. No other file knows of those releases.

Nothing is rewritten on disk, so a folder may be read-only, and the release that wrote it can still open it. A run goes
on as it began: where a default has changed since, it gets the value that does what its release did.
"""

import json
import os
from pathlib import Path
from typing import Any

from launcher.decoding import open_text


def plan(stored: dict[str, Any]) -> None:
    """`plan.json`, in place. A key that it lacks came after its release."""
    spec = stored["spec"]
    spec["lora"].setdefault("experts", "stock")
    spec["train"].setdefault("exact_embedding_state", False)
    if spec["objective"] != "dpo":  # dpo.beta was taken under any objective, and had no effect
        spec.pop("dpo", None)
    if spec["task"]["target"]:  # it refuses any `model` or `data` key that is not at today's default
        spec["data"].pop("too_long", None)
    else:
        _built_in_task(stored)


def _built_in_task(stored: dict[str, Any]) -> None:
    spec = stored["spec"]
    if "as_stored" not in spec["model"]:
        spec["model"]["as_stored"] = False
        if "Llama4TextDecoderLayer" in stored["model"]["block_classes"]:  # its experts were not quantised
            spec["lora"]["experts"] = "stock"
    spec["data"].setdefault("stream", False)
    if "keep_apart" not in spec["eval"]:
        spec["eval"]["keep_apart"] = False
        if classes := (stored.get("data") or {}).get("classes"):  # each spelling of a label was a class
            spec["classify"] = {"labels": classes}
    if spec["objective"] == "classify":  # its labels were classes, whatever they looked like
        spec.setdefault("classify", {}).setdefault("problem", "single_label")
    template = spec["model"]["chat_template"]
    if template and template.startswith("/") and os.path.isfile(template):  # a plan named the file, not its text
        with open_text(Path(template)) as file:
            spec["model"]["chat_template"] = file.read()


def accelerate_settings(plan_file: Path, found: dict[str, Any], planned: dict[str, Any]) -> None:
    """The flattened `accelerate.yaml`, in place. The first release left some settings out, or always wrote the same."""
    if "context_size" in json.loads(plan_file.read_bytes()):
        return
    found.pop("fsdp_auto_wrap_policy", None)
    later = ("fsdp_auto_wrap_policy", "parallelism_config_")
    found |= {name: value for name, value in planned.items() if name.startswith(later) and name not in found}


def token_cache(folder: Path, summary: dict[str, Any], files: dict[str, Any]) -> None:
    """A token cache of format 1, in place. `files` has the bytes of each."""
    import numpy as np

    if summary["format"] != 1:
        return
    summary.setdefault("reading", 1)
    if labels := summary.get("labels"):  # the only field there was. A file had each example's place in this list
        lines = [json.dumps({"label": label}).encode() + b"\n" for label in labels]
        starts = np.cumsum([0, *map(len, lines)], dtype=np.int64)
        files["fields"] = np.frombuffer(b"".join(lines), np.uint8)
        files["field_offsets"] = starts[np.fromfile(folder / "labels", np.int32)].view(np.uint8)
        summary["field_bytes"] = len(files["fields"])
    if not summary.get("has_keys"):  # prompts were not compared, so each example counts as unlike any other
        unique = np.arange(summary["examples"], dtype=np.uint64) + np.uint64(int(summary["digest"][:15], 16))
        files["keys"] = unique.repeat(2).view(np.uint8)
