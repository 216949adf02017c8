"""From the runs that a recipe names as models to folders that can be loaded, or to stand-ins until there are any."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from launcher.errors import Refusal
from launcher.files import building_folder, locked
from launcher.run.checkpoints import choose, list_checkpoints, result_choice
from launcher.run.folder import RunFolder
from launcher.spec.run_as_model import MERGED, STAGE, adapter_and_base, named_models, renamed, run_folder
from launcher.spec.schema import Model, Spec
from launcher.tasks import kind_of

_SHAPE_AND_TOKENS = (
    *("chat_template", "config", "bos_token", "unk_token", "eos_token", "vocabulary_multiple", "trust_remote_code"),
)


def _needs_merging(spec: Spec, key: str, name: str) -> bool:
    wants_whole = key in ("reference", "teacher") or (key == "model.name" and _merges(spec))
    return wants_whole and bool(adapter_and_base(name))


def _merges(spec: Spec) -> bool:
    return spec.model.merge is True or spec.method == "full" or bool(spec.model.adapter) or spec.has_plain_inputs


def _merged(run: RunFolder, step: str | None, say: Callable[[str], None]) -> str:
    """It is written once, and proved as any export is. Without `step`, it is of the run's result."""
    if not list_checkpoints(run):
        raise Refusal(
            f"{run.path} has no checkpoint left, from which its adapter could be merged.",
            "Train the adapter on as it is, or merge it with peft and name that folder.",
        )
    plan, (checkpoint, _) = run.plan(), choose(run, step or result_choice(run))
    target, kind = run.path / MERGED / checkpoint.path.name, kind_of(plan.spec)
    try:
        if not target.is_dir():
            target.parent.mkdir(exist_ok=True)
            with locked(target.parent / ".lock", wait=True):
                if not target.is_dir():  # another launch may have written it while this one waited
                    say(f"Merging the adapter of {run.path} into its base, in {target}")
                    kind.check_base(plan.spec, checkpoint.manifest(), is_named_anew=False)
                    with building_folder(target) as partial:
                        kind.export(run, plan, checkpoint.path, partial, None, proof=True)
    except OSError as error:
        raise Refusal(
            f"cannot write {target}: {error.strerror}.", "Use `launch export RUN --out DIR`, and name that folder."
        ) from None
    return str(target)


def with_results(spec: Spec, say: Callable[[str], None], has_begun: bool) -> Spec:
    """Each run becomes its whole model, or its base and the adapter that is to train on."""
    for key, name in named_models(spec):
        place, path = name, Path(name)
        if name.startswith(STAGE):
            place = str(Path(spec.output_dir or "").parent / name.removeprefix(STAGE))
        elif path.parent.name == MERGED and not path.exists() and (run := run_folder(str(path.parent.parent))):
            _merged(RunFolder(run), path.name.removeprefix("step-"), say)  # it was deleted to save space
        if has_begun or not (run := run_folder(place)):
            continue
        if _needs_merging(spec, key, place):
            place = _merged(RunFolder(run), None, say)
        elif not Path(place).is_relative_to(run):  # the folder of all stages
            place = str(run)
        spec = renamed(spec, key, name, place)
    model = {} if has_begun else adapter_and_base(spec.model.name)
    return spec.replace({"model.merge": "auto"} | {f"model.{key}": value for key, value in model.items()})


def _model_like(earlier: Model, own: Model) -> dict[str, Any]:
    """What that run started from has the shape, the tokenizer and the template of its result."""
    kept = {name: getattr(earlier, name) for name in _SHAPE_AND_TOKENS}
    tokens = {name: (*getattr(earlier, name), *getattr(own, name)) for name in ("add_tokens", "add_words")}
    start = {"name": earlier.name, "revision": earlier.revision, "merge": "auto"}
    return kept | own.model_dump(exclude_defaults=True) | tokens | start


def _is_to_come(run: Path) -> bool:
    """Of its result. A run that has stopped or failed will have none until someone resumes it."""
    return not (run / "model").is_dir() and RunFolder(run).status().state not in ("stopped", "failed")


def with_stand_ins(spec: Spec, stages: Mapping[str, Spec] | None = None, for_unmerged: bool = False) -> Spec:
    """To plan with, in place of the results of `stages` and of runs that have not finished.

    With `for_unmerged`, also in place of those that would have to be merged first.
    """
    for key, name in named_models(spec):
        run = run_folder(name)
        if stages and name.startswith(STAGE):
            earlier = stages[name.removeprefix(STAGE)]
        elif run and (_is_to_come(run) or (for_unmerged and _needs_merging(spec, key, name))):
            earlier = RunFolder(run).plan().spec
            stages = stages or {each.path.name: each.plan().spec for each in RunFolder(run).stages()}
        else:
            continue
        earlier = with_stand_ins(earlier, stages, for_unmerged=True)
        earlier = earlier.replace({f"model.{k}": value for k, value in adapter_and_base(earlier.model.name).items()})
        if key == "model.name":
            start = Model(name=earlier.model.name, revision=earlier.model.revision)  # it reads no template
            spec = spec.replace({"model": _model_like(start if spec.has_plain_inputs else earlier.model, spec.model)})
        elif key == "model.adapter":
            model = _model_like(earlier.model, spec.model) | {"adapter": earlier.model.adapter}
            spec = spec.replace({"model": model, "lora": earlier.lora.model_dump()})
        else:
            spec = renamed(spec, key, name, earlier.model.name or "")
    return spec
