"""Our side of a case, and where it differs from theirs."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from benchmarks.common import read_lines
from launcher.cli.main import dispatch
from launcher.data.step_sources.base import Selection
from launcher.data.step_sources.indexed import Indexed
from launcher.results.weights import SavedTensors
from launcher.run.schedule import is_due, learning_rate
from launcher.spec.complete import complete
from launcher.spec.schema import Spec
from launcher.tasks.inputs import prepare_data

_POLICY = "weights.policy."
Sequences = tuple[tuple[tuple[int, ...], tuple[bool, ...]], ...]


def _comparable(ids: Sequence[int], trained: Sequence[bool] | None) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """Nothing predicts the first token, and nothing behind the last target bears on the loss."""
    if trained is None:
        return tuple(ids), ()
    end = max((at for at, each in enumerate(trained) if each), default=0) + 1
    return tuple(ids[:end]), tuple(trained[1:end])


def _ours(examples: Any, scores: bool) -> Counter[Sequences]:
    return Counter(
        tuple(_comparable(each.ids.tolist(), None if scores else each.loss_mask.tolist()) for each in example.sequences)
        for example in examples
    )


def _theirs(examples: list[list[dict[str, Any]]], scores: bool) -> Counter[Sequences]:
    found = (tuple(_comparable(each["ids"], None if scores else each["trained"]) for each in one) for one in examples)
    return Counter(example for example in found if scores or all(any(trained) for _, trained in example))


def _first_due(interval: str, source: Indexed) -> int | None:
    return next((step for step in range(1, 10_000) if is_due(interval, step, source, 0)), None)


def differences(spec: Spec, theirs: dict[str, Any]) -> Iterator[str]:
    """In all that is settled before step 1."""
    spec = complete(spec)
    (data, corpus), train, scores = prepare_data(spec), spec.train, spec.chosen_objective.scores
    # Each program draws its own rows to hold out.
    parts = [("train", "eval")] if not spec.eval.is_named else [("train",), ("eval",)]
    for names in parts:
        own = sum((_ours(getattr(corpus, name), scores) for name in names), Counter[Sequences]())
        other = sum((_theirs(theirs[name], scores) for name in names), Counter[Sequences]())
        if own != other:
            yield f"tokens: {(own - other).total()} only ours, {(other - own).total()} only theirs"
    pairs = {"lora dropout": (spec.lora.dropout, theirs["lora_dropout"]), "clip": (train.clip, theirs["clip"])}
    pairs |= {"weight decay": (train.weight_decay, theirs["weight_decay"])}
    found: dict[str, tuple[Any, Any]] = {**pairs, "Adam": ([*train.betas, train.epsilon], theirs["adam"])}
    found["patience"] = spec.eval.patience, theirs["patience"]
    is_packed = bool(train.global_batch_tokens)
    source = Indexed(Selection.of(corpus.train, corpus.train.sizes()), spec, corpus.mixture)
    # A row that is there twice is held out twice, or not at all.
    if not is_packed and abs(len(corpus.eval) - len(theirs["eval"])) > 1:
        yield f"held out: {len(corpus.eval)}, theirs {len(theirs['eval'])}"
    if not is_packed:  # packed, the number of steps depends on how well each program fills them
        found |= {"batch": (train.global_batch_size, theirs["batch"]), "steps": (data.steps, theirs["steps"])}
        if _theirs(theirs["train"], scores).total() < len(theirs["train"]):  # it keeps rows with nothing to train
            del found["steps"]
        for name, interval in {"eval_every": spec.eval.every, "save_every": spec.checkpoint.every}.items():
            found |= (
                {name: (_first_due(interval, source), theirs[name])} if theirs[name] and interval != "30min" else {}
            )
    yield from (f"{name}: {own}, theirs {other}" for name, (own, other) in found.items() if own != other)
    rates = [learning_rate(train, step + 1, theirs["steps"]) for step in range(theirs["steps"])]
    if not all(math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-15) for a, b in zip(rates, theirs["rates"], strict=True)):
        yield f"rates: {rates[:4]}, theirs {theirs['rates'][:4]}"


def train_ours(recipe: Path, folder: Path) -> tuple[list[float], dict[str, list[int]]]:
    """The losses and the trained weights' shapes. Step 1 has a rate of 0, so its checkpoint is the starting point."""
    settings = ["hardware=cpu", "checkpoint.every=1steps", "checkpoint.keep=9"]
    settings += [f"output_dir={folder / 'run'}", f"hardware.cache_dir={folder / 'cache'}"]
    with redirect_stdout(StringIO()):
        dispatch([f"recipe={recipe}", *settings])
    saved = SavedTensors(folder / "run/checkpoints/step-1")
    weights = {name.replace(".default", ""): saved.tensor(_POLICY + name) for name in saved.names(_POLICY)}
    drawn = {
        name: value for name, value in weights.items() if re.search(r"lora_A|^score|(tokens|lm_head)\.weight", name)
    }
    save_file(drawn, folder / "start.safetensors")
    losses = [line["loss"] for line in read_lines(folder / "run/metrics.jsonl")]
    return losses, {name: list(value.shape) for name, value in weights.items()}
