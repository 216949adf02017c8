"""Evaluating checkpoints, or a model as it is, on real workers that are planned in a scratch folder."""

import json
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.api import row_losses
from launcher.api.display import Display
from launcher.api.planning import inventory_here, prepared_plan, resolved, write_run
from launcher.api.training import train_in
from launcher.errors import Refusal
from launcher.files import write_atomically
from launcher.models.heads import head_of
from launcher.plan.schema import Plan
from launcher.run.checkpoints import Checkpoint
from launcher.run.evaluation import Evaluation
from launcher.run.folder import RunFolder
from launcher.run.scoring import scorer
from launcher.spec.layers import Override, key_of
from launcher.spec.schema import EVAL_SOURCE_KEYS, Source, Spec
from launcher.tasks import kind_of
from launcher.units import counted

_LENGTH_KEYS = ("data.max_length", "data.too_long")
KEYS = (
    *("hardware", "strategy", "offload", "precision", "memory.", "parallel.", "speed.", "eval."),
    *("model.name", "model.revision", *_LENGTH_KEYS),
)
"""Those that an evaluation may change."""
# Generating needs the model's own attention and cache.
_TO_GENERATE = {"memory.packing": False, "parallel.context": 1, "speed.fused": False, "speed.compile": False}


class RowsWanted(NamedTuple):
    """`--rows`"""

    target: Path
    with_training: bool


def sets_length(overrides: Sequence[Override]) -> bool:
    return any(key_of(each) in _LENGTH_KEYS for each in overrides)


def _keeping_rows_whole(spec: Spec, display: Display, begun: Plan | None) -> Spec:
    """A limit that was chosen for training would score a test set's short rows alone."""
    from launcher.tasks import eval_data

    kind = kind_of(spec := resolved(spec, display, has_begun=bool(begun)))
    if not spec.eval.is_named or spec.has_plain_inputs:  # those are cut at inference too
        return spec
    if begun and begun.data:
        counting = eval_data.without_training_data(spec, begun.data.classes)
    else:  # the classes are still to be found, from the training data
        counting = spec.replace({"data.too_long": "cut"})
    with display.tokenising() as progress:
        prepared = kind.prepare(counting, progress)
    if not prepared or not (count := eval_data.rows_too_long(prepared.corpus)):
        return spec
    display.say(
        f"data.max_length={spec.data.max_length} is lifted, so that {counted(count, 'longer row')} can be scored whole."
    )
    return eval_data.with_whole_rows(spec, prepared.corpus.classes)


def _plan(spec: Spec, display: Display, begun: Plan | None, keeps_limit: bool, rows: RowsWanted | None) -> Plan:
    with_training = bool(rows and rows.with_training)
    if rows:
        row_losses.check_target(rows.target)
        if spec.chosen_objective.sampling:
            raise Refusal("--rows gives each row's loss, and this run samples its examples.", "See rollouts.jsonl.")
    if generates := scorer(spec.eval):
        kind_of(spec).require_language_model(spec, "is not a language model, so eval.score has no answers to mark.")
        if not head_of(spec).predicts_tokens:
            raise Refusal(
                f"objective={spec.objective} writes no answers for eval.score to mark.", "Use eval.score=null."
            )
    if spec.eval.is_named and not with_training:  # nothing is trained here, so there is nothing to keep it apart from
        spec = spec.replace({"eval.keep_apart": False})
    spec = spec.replace({"trackers": (), **(_TO_GENERATE if generates else {})})
    inventory = inventory_here(spec)
    spec = spec if keeps_limit or with_training else _keeping_rows_whole(spec, display, begun)
    plan = prepared_plan(spec, inventory, display, begun)
    if not (plan.data and (plan.data.eval_examples or (with_training and not generates))):
        raise Refusal("there are no held-out examples.", "Name some with eval.path or eval.split, or set eval.size.")
    if generates and not plan.data.has_dialogues:
        raise Refusal("eval.score needs prompts with responses, and the data is plain text.", "Use eval.score=null.")
    return plan


def _shortfall(plan: Plan, display: Display) -> dict[str, int]:
    """How much of the data is not scored as it stands."""
    from launcher.tasks import eval_data, inputs

    if not (plan.data and plan.data.train_caches):  # a task's own examples
        return {}
    corpus = inputs.find_corpus(plan)
    for notice in corpus.eval.caches[0].summary.notices if plan.spec.eval.is_named else ():
        display.warn(notice)
    if cut := eval_data.examples_cut(corpus, plan.spec):
        display.warn(
            f"{counted(cut, 'example')} lost their end to data.max_length={plan.spec.data.max_length}, and no answer "
            "is marked against those. Raise it to score them whole."
        )
    return {"cut": cut, "left_out": eval_data.rows_left_out(corpus, plan.spec)}


def _measure(
    plan: Plan, checkpoints: list[Checkpoint | None], display: Display, rows: RowsWanted | None
) -> list[Evaluation]:
    """None is the untuned model, and comes first."""
    scratch, marks = RunFolder(Path(tempfile.mkdtemp(prefix="launch-evaluation-"))), scorer(plan.spec.eval)
    shortfall = _shortfall(plan, display)
    with scratch.claim("launcher"):
        write_run(scratch, plan)
        request = {"checkpoints": [each and str(each.path) for each in checkpoints], "generate": bool(marks)}
        splits = ["eval", "train"] if rows and rows.with_training else ["eval"]
        steps = checkpoints[-1].step if checkpoints[-1] else plan.data and plan.data.steps
        scratch.evaluation_request.write_text(
            json.dumps(request | {"rows": rows and {"splits": splits, "steps": steps}})
        )
        train_in(scratch, display)  # a failure keeps the folder, for its logs
    lines, found = scratch.metrics(), []
    of_rows = row_losses.hand_over(scratch, rows.target) if rows else None
    shutil.rmtree(scratch.path)
    for checkpoint, line in zip(checkpoints, lines, strict=True):
        metrics = {name: float(value) for name, value in line.items() if name.startswith("eval_")}
        answers = line["answers"]
        if marks and not answers:
            raise Refusal(
                "no example has a prompt and a whole response, so there is no answer to mark.",
                "Raise data.max_length, or use eval.score=null.",
            )
        if marks:
            answers = [each | {"score": marks[1](each["answer"], each["expected"], each["prompt"])} for each in answers]
            metrics[f"eval_{marks[0]}"] = statistics.fmean(each["score"] for each in answers)
        data = plan.spec.eval.path or plan.spec.eval.split or "the held-out examples"
        count = plan.data.eval_examples if plan.data else 0
        found.append(
            Evaluation(
                step=checkpoint.step if checkpoint else 0,
                data=data,
                examples=count,
                metrics=metrics,
                answers=answers,
                rows=of_rows if checkpoint is checkpoints[-1] else None,
                **shortfall,
            )
        )
    return found


def evaluate_as_it_is(spec: Spec, display: Display, keeps_limit: bool, rows: Path | None = None) -> Evaluation:
    wanted = RowsWanted(rows, with_training=bool(spec.data.entries)) if rows else None
    if spec.eval.path and not spec.data.entries:
        spec = spec.replace({f"data.{name}": spec.get(f"eval.{name}") for name in Source.model_fields})
    return _measure(_plan(spec, display, None, keeps_limit, wanted), [None], display, wanted)[0]


def _check_held_out(run: RunFolder, plan: Plan, checkpoint: Checkpoint, display: Display) -> None:
    from launcher.tasks import eval_data, inputs

    own = run.plan()
    keys = (*EVAL_SOURCE_KEYS, "eval.size", "eval.keep_apart", *_LENGTH_KEYS)
    if plan.spec.eval.is_named:
        of_run = inputs.cached_data(own.data, own.spec)
        if of_run and (trained := eval_data.trained_prompts(inputs.find_corpus(plan), of_run.corpus)):
            display.warn(f"Overlap: the run trained on the prompts of {counted(trained, 'example')} that are scored.")
    elif all(plan.spec.get(key) == own.spec.get(key) for key in keys):
        if kind_of(plan.spec).task(run, plan, as_saved=False).fingerprint() != checkpoint.manifest().data_fingerprint:
            display.warn(
                "The data has changed since the run, so it may have trained on examples that are now held out."
            )
    elif plan.data and plan.data.train_caches:
        with_moved_base = own.spec.replace({"model": plan.spec.model.model_dump()})
        own = own.model_copy(update={"spec": with_moved_base})
        eval_data.refuse_trained_examples(inputs.find_corpus(plan), plan.spec, inputs.find_corpus(own), own.spec)


def evaluate(
    run: RunFolder,
    old: Plan,
    checkpoint: Checkpoint,
    tuned: list[bool],
    display: Display,
    keeps_limit: bool,
    rows: Path | None,
) -> list[Evaluation]:
    """`old` is the run's plan, with the overrides in its Spec. A comparison is kept in the run, for its report."""
    kind, own = kind_of(old.spec), run.plan().spec.eval
    spec = kind.with_saved_code(run, old.spec)
    if spec.eval.path != own.path and spec.eval.size == own.size:  # that size was chosen for other data
        spec = spec.replace({"eval.size": "auto"})
    names_other_data = any(spec.get(key) != run.plan().spec.get(key) for key in EVAL_SOURCE_KEYS)
    wanted = RowsWanted(rows, with_training=not names_other_data) if rows else None
    plan = _plan(spec, display, old, keeps_limit, wanted).model_copy(update={"working_dir": old.working_dir})
    _check_held_out(run, plan, checkpoint, display)
    found = _measure(plan, [checkpoint if each else None for each in tuned], display, wanted)
    try:
        if any(tuned) and found[-1].metrics:
            kept = [each.model_dump(exclude={"rows"}) for each in found]
            write_atomically(run.evaluation_file, json.dumps(kept, indent=2) + "\n")
        if any(tuned) and found[-1].rows:
            write_atomically(run.worst_rows_file, json.dumps({"step": checkpoint.step} | found[-1].rows, indent=2))
    except OSError as error:
        display.warn(f"The evaluation is not kept for the report: {error.strerror}.")
    return found
