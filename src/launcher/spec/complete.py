"""From a composed Spec to one that stands alone: defaults filled, paths absolute, and no keys that contradict."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from launcher.decoding import open_text
from launcher.errors import Refusal
from launcher.files import local_path, matching
from launcher.objectives.grpo import MATCHING_REWARDS
from launcher.spec.run_as_model import STAGE, going_on_from, run_folder, saved_keys
from launcher.spec.schema import Spec
from launcher.spec.secrets import refuse_secrets
from launcher.spec.stages import Stages, with_folder_names
from launcher.spec.task_keys import check_task_keys
from launcher.spec.yaml_file import LARGEST_FILE

BUILT_IN_TEMPLATES = ("chatml", "alpaca", "plain", "none")
MOST_EPOCHS = 1_000_000


def complete(spec: Spec, saved: Spec | None = None, given: Collection[str] = (), stages: Stages | None = None) -> Spec:
    """`saved` is a resumed run's spec. A new one has the keys that were `given`, and any earlier stages."""
    refuse_secrets(spec, saved)
    if (spec.train.epochs or 1) > MOST_EPOCHS and not (saved and saved.train.epochs == spec.train.epochs):
        raise Refusal(f"train.epochs is at most {MOST_EPOCHS:,}.", "For a longer run, give train.steps.")
    spec = spec.replace(_absolute_paths(spec))
    spec = spec if saved else _after_its_run(with_folder_names(spec, list(stages or ())), given, stages or {})
    check_task_keys(spec)
    return _with_template_text(spec.replace(_defaults(spec)))


def _after_its_run(spec: Spec, given: Collection[str], stages: Stages) -> Spec:
    name = spec.model.name or ""
    if spec.model.adapter:
        return spec
    if name.startswith(STAGE):
        return going_on_from(spec, stages[name.removeprefix(STAGE)].model_dump(mode="json"), given)
    return going_on_from(spec, saved_keys(run), given) if (run := run_folder(name)) else spec


def _defaults(spec: Spec) -> dict[str, Any]:
    train, changes = spec.train, dict[str, Any]()
    if train.steps is None and train.epochs is None:
        changes["train.epochs"] = 1.0
    if train.global_batch_size is None and train.global_batch_tokens is None:
        changes["train.global_batch_size"] = 8
    if train.lr is None:
        changes["train.lr"] = spec.chosen_objective.default_learning_rate(spec.method)
    if train.min_lr > (peak := train.lr or changes["train.lr"]):
        raise Refusal(f"train.min_lr={train.min_lr:g} is above the peak, train.lr={peak:g}.")
    if spec.eval.patience:
        changes["checkpoint.keep_best"] = True
    return changes


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))  # drops `..` but keeps links


def _absolute_if_local(path: str | None) -> str | None:
    if path is None or path in BUILT_IN_TEMPLATES or _is_jinja(path):
        return path
    try:
        exists = Path(path).exists() or next(matching(path), None) is not None
    except (OSError, ValueError):
        return path
    return _absolute(path) if exists or path.startswith(("/", "./", "../", "~")) else path


def _absolute_code(entry: str) -> str | None:
    """For `file.py:NAME`, and for a folder that stands in a list of those. `module:NAME` and bare words stay."""
    file, _, name = entry.rpartition(":")
    if file.endswith(".py"):
        return f"{_absolute(file)}:{name}"
    return entry if file or entry in MATCHING_REWARDS else _absolute_if_local(entry)


def _absolute_paths(spec: Spec) -> dict[str, Any]:
    """Workers and later resumes start in other folders."""
    changes: dict[str, Any] = {
        "data.sources": tuple(
            source.model_dump()
            | {"path": _absolute_if_local(source.path), "media_dir": source.media_dir and _absolute(source.media_dir)}
            for source in spec.data.sources
        )
    }
    for name in ("data.media_dir", "eval.media_dir"):
        changes[name] = spec.get(name) and _absolute(spec.get(name))
    for name in ("output_dir", "hardware.cache_dir", "hardware.runs_dir", "hardware.vllm"):
        changes[name] = spec.get(name) and str(local_path(name, spec.get(name)))
    for name in (
        "model.name",
        "model.adapter",
        "model.chat_template",
        "reference",
        "teacher",
        "data.path",
        "eval.path",
    ):
        changes[name] = _absolute_if_local(spec.get(name))
    for name in ("eval.score", "task.target", *spec.chosen_objective.path_keys):
        value = spec.get(name)
        changes[name] = (
            tuple(map(_absolute_code, value)) if isinstance(value, tuple) else value and _absolute_code(value)
        )
    return changes


def _with_template_text(spec: Spec) -> Spec:
    """A template's file is read once, here. The run keeps the text, so what becomes of the file does not matter."""
    choice = spec.model.chat_template
    if choice is None or choice in BUILT_IN_TEMPLATES or _is_jinja(choice):
        return spec
    if not os.path.isfile(choice):
        raise Refusal(
            f"model.chat_template={choice} is not a file or a template.", f"Built in: {', '.join(BUILT_IN_TEMPLATES)}."
        )
    with open_text(Path(choice)) as file:
        text = file.read(LARGEST_FILE + 1)
    if len(text) > LARGEST_FILE or not _is_jinja(text):
        raise Refusal(f"{choice} is not a Jinja template of at most {LARGEST_FILE // 1024} KiB.")
    return spec.replace({"model.chat_template": text})


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
