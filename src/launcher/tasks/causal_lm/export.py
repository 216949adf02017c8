"""The built-in task's results, each written and then proved; and the same proof of what a run starts from."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from launcher.errors import Refusal, RunError, first_line
from launcher.hardware.host import free_ram
from launcher.models import hub
from launcher.models.adapter_files import StartingAdapter
from launcher.models.heads import head_of
from launcher.models.loading.place import DTYPES
from launcher.models.loading.prequantized import stored_format
from launcher.models.towers import is_multimodal
from launcher.models.vocabulary import vocabulary_size
from launcher.plan.schema import Plan
from launcher.results.adapter import write_adapter
from launcher.results.blueprint import Blueprint
from launcher.results.card import UNPROVED, Loading
from launcher.results.configs import write_config, write_generation_config
from launcher.results.inputs import Inputs, copy_files
from launcher.results.loading import AdapterCode, has_stock_loader, whole_model_code
from launcher.results.outputs import Outputs, recorded_outputs
from launcher.results.proof import SIGNIFICANT_BITS, Trial, Verdict, prove
from launcher.results.shards import ExportedTensors, write_shards
from launcher.results.tokenizer_files import behaviour, write_tokenizer
from launcher.results.trained import TrainedModel
from launcher.run.folder import RunFolder
from launcher.run.results import note_base
from launcher.spec.schema import Spec
from launcher.tasks.inputs import find_corpus

_SCRATCH = ".proof"
_MADE_UP = {"image": "a made-up image", "audio": "a made-up recording"}


def _classes(plan: Plan) -> tuple[str, ...]:
    return () if head_of(plan.spec).predicts_tokens else (plan.data or find_corpus(plan)).classes


def trained_model(folder: RunFolder, plan: Plan, checkpoint: Path | None, whole: bool = True) -> TrainedModel:
    blueprint = Blueprint(plan.spec, Inputs(plan.spec, folder.inputs), _classes(plan), whole)
    return TrainedModel(blueprint, checkpoint, DTYPES[plan.precision])


def _write_small_files(trained: TrainedModel, dtype: torch.dtype, target: Path) -> None:
    copy_files(trained.blueprint.inputs.files, target)
    write_config(trained, dtype, target)
    write_generation_config(trained.blueprint, target)
    write_tokenizer(trained.blueprint.inputs, target)
    trained.blueprint.inputs.write_processor(target)


def _adapter_verdict(code: AdapterCode, trial: Trial, scratch: Path) -> Verdict | None:
    """None where the base is stored quantised in a way that stock libraries cannot load on a CPU."""
    if not has_stock_loader(code.blueprint):
        return None
    verdict = prove(trial, code.alternatives(), scratch)
    return None if stored_format(code.blueprint.own_config) and not verdict.loads else verdict


def _trial(blueprint: Blueprint, checkpoint: Path, target: Path, ram_bytes: int, precision: str = "fp32") -> Trial:
    return Trial(
        folder=target,
        outputs=recorded_outputs(checkpoint),
        bits=SIGNIFICANT_BITS[precision],
        tokenizer=behaviour(blueprint.tokenizer),
        stop_token=blueprint.tokenizer.eos_token_id if blueprint.head.predicts_tokens else None,
        ram_bytes=ram_bytes,
    )


def _passed(blueprint: Blueprint, trial: Trial, verdict: Verdict) -> Loading:
    if verdict.fault:
        raise RunError(
            f"the result is not handed over. Loaded in stock libraries as its card says, {verdict.fault}.",
            "The checkpoint is unharmed. `launch export --unproved` writes a model without this check.",
        )
    if not trial.outputs:
        return Loading(verdict.code, "It loads in stock libraries. Its checkpoint has no outputs to compare it with.")
    what, media = blueprint.head.output_name, trial.outputs.with_media
    also = f" and on a prompt with {' and '.join(_MADE_UP[kind] for kind in media['kinds'])}" if media else ""
    return Loading(
        verdict.code,
        f"Loaded in stock libraries as its card says, it gives the run's own {what} on {len(trial.outputs.ids)} "
        f"excerpts of the data{also} (mean gap {verdict.gap:.1g}).",
    )


def export(
    folder: RunFolder, plan: Plan, checkpoint: Path, target: Path, precision: str, proof: bool, ram_bytes: int = 0
) -> Loading:
    """A whole model. Adapters are merged into the weights that they were trained on, quantised or not."""
    trained = trained_model(folder, plan, checkpoint)
    _write_small_files(trained, DTYPES[precision], target)
    write_shards(ExportedTensors(trained, DTYPES[precision]), target)
    alternatives = list(whole_model_code(trained.blueprint))
    if not proof:
        return Loading(alternatives[0], UNPROVED)
    trial = _trial(trained.blueprint, checkpoint, target, ram_bytes, precision)
    return _passed(trained.blueprint, trial, prove(trial, alternatives, target.with_name(_SCRATCH)))


def _base_line(folder: RunFolder, spec: Spec) -> str:
    """A card may be published, so it does not say where a local base lies. The run folder does."""
    place = hub.location(spec.model.name or "")
    if not hub.is_local(place):
        return f"base = {place!r}"
    note_base(folder, place)
    remark = f"or give the folder of {hub.public_name(place)!r}"
    return f'base = open(f"{{path}}/../{folder.base_file.name}").read()  # {remark}'


def write_result(folder: RunFolder, plan: Plan, checkpoint: Path, target: Path) -> Loading:
    spare_ram = free_ram() // 2
    if plan.spec.method == "full":
        return export(folder, plan, checkpoint, target, plan.precision, True, spare_ram)
    trained = trained_model(folder, plan, checkpoint)
    blueprint, rows = trained.blueprint, trained.rows if trained.is_resized else None
    write_adapter(trained, plan.working_dir, target)
    write_generation_config(blueprint, target)
    write_tokenizer(blueprint.inputs, target)
    blueprint.inputs.write_processor(target)
    code = AdapterCode(blueprint, trained.trained_in, rows, _base_line(folder, plan.spec))
    trial = _trial(blueprint, checkpoint, target, spare_ram)
    if verdict := _adapter_verdict(code, trial, target.with_name(_SCRATCH)):
        return _passed(blueprint, trial, verdict)
    return Loading(
        next(code.alternatives()),
        "It was not compared with the run's own model, since stock libraries cannot load this base's "
        f"{stored_format(blueprint.own_config)} on a CPU. `launch export` writes a model that is.",
    )


def start_verdict(folder: RunFolder, plan: Plan, outputs: Outputs, new_head: Tensor | None) -> Verdict | None:
    """Whether the run begins at what stock libraries give for its adapter or classifier. None if they cannot say."""
    spec, inputs = plan.spec, Inputs(plan.spec, folder.inputs)
    adapter = StartingAdapter(spec) if spec.model.adapter else None
    blueprint = Blueprint(spec, inputs, _classes(plan), whole=not adapter or adapter.is_for_whole_model)
    rows = adapter.vocabulary_size if adapter else None
    code = AdapterCode(
        blueprint,
        DTYPES[plan.precision],
        rows if rows != vocabulary_size(blueprint.base) else None,
        base=f"base = {hub.location(spec.model.name or '')!r}",
        path=f"path = {str(adapter.folder) if adapter else None!r}",
        is_result=False,
    )
    trial = Trial(
        folder=folder.path,
        outputs=outputs,
        ram_bytes=free_ram() // 2,
        rows=len(inputs.tokenizer),
        new_head=None if new_head is None else new_head.tolist(),
    )
    return _adapter_verdict(code, trial, folder.path / _SCRATCH)


def _check_processor(blueprint: Blueprint) -> None:
    name, revision = blueprint.spec.model.name or "", blueprint.spec.model.revision
    if hub.is_local(name) or any("processor" in each for each in blueprint.inputs.files):
        return
    if is_multimodal(blueprint.base.config) and not hub.is_known_to_lack(name, revision, "preprocessor_config.json"):
        raise Refusal(
            f"the cache has no processor files for {name}, so an export could not take images or audio.",
            "Run `launch prepare` on a machine that reaches the hub and shares this cache.",
        )


def check_result(spec: Spec, classes: tuple[str, ...]) -> None:
    """Before step 1, all of writing a result that needs no trained weights."""
    blueprint = Blueprint(spec, Inputs(spec), classes)
    _check_processor(blueprint)
    places = blueprint.base.state_dict()
    if lost := [name for name in blueprint.in_training.state_dict() if blueprint.rename(name) not in places]:
        raise Refusal(f"the result could not be written: {type(blueprint.base).__name__} has no place for {lost[0]}.")
    trained = TrainedModel(blueprint, None, torch.float32)
    try:
        with tempfile.TemporaryDirectory(prefix="launch-result-") as scratch:
            _write_small_files(trained, torch.float32, Path(scratch))
        for source in trained.sources:
            source.as_stored({name: torch.empty(each.shape, device="meta") for name, each in source.weights.items()})
        if spec.method != "full":
            blueprint.adapted()
    except (Refusal, OSError):
        raise
    except Exception as error:  # each library has its own
        raise Refusal(
            f"the result could not be written for {spec.model.name}: {type(error).__name__}: {first_line(error)}"
        ) from None
