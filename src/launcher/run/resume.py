"""What may change when a run goes on."""

import textwrap
from typing import Any

from launcher.data.difference import describe_difference
from launcher.data.schema import DataFacts
from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.run import base_weights
from launcher.run.checkpoints import Manifest, list_checkpoints
from launcher.run.folder import RunFolder
from launcher.spec.dump import value_text
from launcher.spec.keys import all_keys
from launcher.spec.schema import DATA_SOURCE_KEYS, EVAL_SOURCE_KEYS, Spec

_FREE = (
    *("hardware.", "memory.", "parallel.", "speed.", "checkpoint.", "strategy", "offload", "output_dir", "trackers"),
    *("eval.every", "eval.patience", "eval.score", "eval.pattern", "eval.max_tokens"),
    *("train.steps", "train.epochs", "model.trust_remote_code", "model.merge", "data.max_bad_rows"),
    *("rl.engine", "rl.timeout_seconds", "rl.max_logprob_gap"),
    # Where the data lies may change; the tokens are compared instead.
    *DATA_SOURCE_KEYS,
    *EVAL_SOURCE_KEYS,
    *("data.sources", "data.special_tokens", "data.too_long", "eval.keep_apart", "precision"),
)
_FIXED = (
    "method",
    "lora.r",
    "lora.targets",
    "lora.dora",
    "lora.rslora",
    "model.family",
    "model.as_stored",
    "lora.experts",
    "lora.also_train",
    "lora.untie_head",
    "lora.b_lr_ratio",
    "model.add_tokens",
    "model.add_words",
    "model.train_only",
    "model.train_towers",
    "model.media",
    "model.vocabulary_multiple",
    "train.optimizer",
    "train.exact_embedding_state",
)
_FLAG = "To go on all the same, add --allow-changes."


def _changed(old: Spec, new: Spec) -> list[str]:
    changed = [name for name in all_keys() if old.get(name) != new.get(name) and not name.endswith("_field")]
    if [source.weight for source in old.data.sources if source.weight] != [
        source.weight for source in new.data.sources if source.weight
    ]:
        changed.append("the weights of data.sources")
    return changed


def _is_free(name: str) -> bool:
    return name.startswith(_FREE) and name != "speed.fp8"


def _shown(spec: Spec, name: str) -> str:
    return textwrap.shorten(value_text(spec.get(name)), 300)  # a template's text is long


def check_overrides(old: Spec, new: Spec, manifest: Manifest, allow_changes: bool) -> list[str]:
    """Refuse what would change the result, unless allowed. Returns the allowed changes, for the run's record."""
    moved = base_weights.moved(old, new, manifest)
    changed = [name for name in _changed(old, new) if not _is_free(name) and name not in moved]
    if old.train.chosen_optimizer.shares_state_with(new.train.chosen_optimizer):
        changed = [name for name in changed if name != "train.optimizer"]
    if fixed := [name for name in changed if name in _FIXED]:
        raise Refusal(
            f"{fixed[0]} cannot change in mid-run: the checkpoint's weights and optimizer state are for "
            f"{value_text(old.get(fixed[0]))}.",
            "Start a new run from this one's result, with model.adapter or model.name.",
        )
    told = [
        f"{name} from {_shown(old, name)} to {_shown(new, name)}" if name in all_keys() else name for name in changed
    ]
    if told and not allow_changes:
        raise Refusal(f"changing {'; '.join(told)} would change the result, so it would no longer be this run.", _FLAG)
    return told


def resumed_spec(old: Spec, new: Spec, old_steps: int | None) -> Spec:
    """`old_steps` is how long the run was to be, if it has begun."""
    before, train, changes = old.train, new.train, dict[str, Any]()
    if new.method != old.method and train.lr == before.lr == old.chosen_objective.default_learning_rate(old.method):
        changes["train.lr"] = new.chosen_objective.default_learning_rate(new.method)
    # A warm-up given as a share keeps its length when the run is extended, rather than begin again.
    extended = (train.steps, train.epochs) != (before.steps, before.epochs)
    if old_steps and extended and train.warmup == before.warmup:
        changes["train.warmup"] = f"{before.warmup_steps(old_steps)}steps"
    return new.replace(changes)


def refuse_to_overwrite(folder: RunFolder) -> None:
    if folder.model.exists() and not list_checkpoints(folder):
        raise Refusal(
            f"{folder.path} has a result and no checkpoint, so training would start again from step 1 and replace it.",
            "Start a new run from the result, with model.adapter or model.name.",
        )


def check_checkpoint(
    plan: Plan, manifest: Manifest, fingerprint: str, allow_changes: bool, before: DataFacts | None = None
) -> list[str]:
    """`before` is the data as the run's last plan has it."""
    layout = plan.spec.train.chosen_optimizer.state_layout(plan.mesh)
    if layout != manifest.optimizer_layout:
        raise Refusal(
            f"the optimizer state of {plan.spec.train.optimizer} is {manifest.optimizer_layout}, "
            f"and cannot become {layout}.",
            "It is quantised in blocks that follow the shards, and resetting it would change the result.",
            "Resume with the same strategy and number of devices, or start a new run from `launch export`.",
        )
    told, details = base_weights.changes(plan.spec, manifest), tuple[str, ...]()
    if plan.precision != manifest.precision:
        told.append(f"the precision changed from {manifest.precision} to {plan.precision}")
    if fingerprint != manifest.data_fingerprint:
        how = describe_difference(before, plan.data) if before and plan.data else []
        told.append(
            "the training data is not what the run has trained on so far" + (f" ({'; '.join(how)})" if how else "")
        )
        details = plan.data.notices if plan.data else ()
    if told and not allow_changes:
        raise Refusal(
            f"{', and '.join(told)}.", *details, "The rest of the run would differ from an unbroken one.", _FLAG
        )
    return told
