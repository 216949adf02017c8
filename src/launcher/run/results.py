"""`model/` is the result of a run's last step. When a finished run trains on, the old one makes way."""

import json
from pathlib import Path
from typing import Any

from launcher.files import remove_folder, write_atomically
from launcher.plan.schema import Plan
from launcher.run.checkpoints import Checkpoint, newest_complete
from launcher.run.evaluation import has_rollouts, worse_warning
from launcher.run.folder import RunFolder
from launcher.run.journal import Tail, newest_first
from launcher.spec.schema import Spec

_EARLIER = "model-step-"


def _result_step(folder: RunFolder) -> int:
    ends = (event for event in newest_first(folder.events_file, "step") if event["kind"] == "ended")
    return next((int(event["step"]) for event in ends if event["text"].startswith("Finished")), 0)


def set_result_aside(folder: RunFolder) -> Path | None:
    """Call it before a later checkpoint appears."""
    if not folder.model.is_dir():
        return None
    earlier = folder.path / f"{_EARLIER}{_result_step(folder)}"
    remove_folder(earlier)
    return folder.model.rename(earlier)


def remove_earlier_results(folder: RunFolder) -> None:
    for earlier in folder.path.glob(f"{_EARLIER}[0-9]*"):
        remove_folder(earlier)


def with_result_warnings(plan: Plan) -> Plan:
    """For folders in which an earlier version left `model/` in place while the run trained on."""
    found = []
    for key in ("model.name", "model.adapter", "reference", "teacher"):
        path = Path(plan.spec.get(key) or "")
        folder = RunFolder(path.parent if path.name == "model" else path)
        if path.is_absolute() and folder.plan_file.is_file() and folder.status().state != "finished":
            step, saved = _result_step(folder), newest_complete(folder)
            if saved and saved.step > step:
                found.append(
                    f"{key} is the result of step {step}, and that run has since gone on to step {saved.step}."
                )
    return plan.model_copy(update={"warnings": (*plan.warnings, *found)})


def base_name(place: str, working_dir: str) -> str:
    """What an adapter's config calls its base. It may be published, so it holds no absolute path.

    A folder inside the one that the run was launched from keeps its path from there, which stock peft can load.
    """
    from launcher.models.hub import is_local, public_name

    if "/" in (name := public_name(place)) or not is_local(place):
        return name
    is_near = Path(place).is_relative_to(working_dir) and working_dir != "/"
    return f"./{Path(place).relative_to(working_dir) if is_near else name}"  # so that it is never taken for a hub id


def note_base(folder: RunFolder, place: str) -> None:
    write_atomically(folder.base_file, place)


def point_result_at(folder: RunFolder, spec: Spec) -> None:
    """An adapter names its base, which stock peft then loads."""
    from launcher.models.hub import location

    if (file := folder.model / "adapter_config.json").is_file():
        note_base(folder, place := location(spec.model.name or ""))
        base = {"base_model_name_or_path": base_name(place, str(Path.cwd())), "revision": spec.model.revision}
        write_atomically(file, json.dumps(json.loads(file.read_bytes()) | base, indent=2))


def step_metrics(folder: RunFolder, step: int) -> dict[str, Any]:
    return next((line for line in newest_first(folder.metrics_file) if line["step"] == step), {})


def loss_before(folder: RunFolder, checkpoint: Checkpoint) -> float | None:
    """The untuned model's, on the examples that this step was evaluated on."""
    if (loss := checkpoint.manifest().counters.eval_loss_before) is not None:
        return loss
    first: dict[str, Any] = next(Tail(folder.metrics_file).read(), {})
    return first.get("eval_loss_before")


def worse_than_untuned(folder: RunFolder, checkpoint: Checkpoint) -> str | None:
    line = step_metrics(folder, checkpoint.step)
    before, after = loss_before(folder, checkpoint), line.get("eval_loss")
    return None if before is None or after is None else worse_warning(float(before), float(after), has_rollouts(line))
