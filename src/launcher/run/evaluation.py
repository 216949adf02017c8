"""What `launch eval` found for one state of a model, and how several are set side by side."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from launcher.run.folder import RunFolder
from launcher.spec.schema import Spec
from launcher.units import counted

REWARD = "reward"
"""The metric. The objective that trains a reward model only has the same name."""


class Answer(BaseModel):
    """One generated answer, and its mark."""

    prompt: str
    expected: str
    answer: str
    score: float


class Evaluation(BaseModel):
    """The metrics of one checkpoint on one set of examples."""

    step: int
    """0 is the untuned model."""
    data: str
    examples: int
    metrics: dict[str, float]
    answers: list[Answer] = []
    cut: int = 0
    """Examples that lost their end to `data.max_length`."""
    left_out: int = 0
    """Rows of the data that gave no example."""
    rows: dict[str, Any] | None = None
    """Under `--rows`: how many `examples` were written, and the `worst` with their text."""

    @property
    def counts(self) -> str:
        """What the metrics are of."""
        told = [counted(self.examples, "example")]
        told += [f"{self.cut:,} of them cut short"] if self.cut else []
        told += [f"{len(self.answers):,} answered"] if 0 < len(self.answers) < self.examples else []
        return ", ".join(told + ([f"{counted(self.left_out, 'more row')} left out"] if self.left_out else []))

    @property
    def name(self) -> str:
        return f"step {self.step}" if self.step else "untuned"


def kept_evaluations(folder: RunFolder) -> list[Evaluation]:
    """Those of the last `launch eval`."""
    file = folder.evaluation_file
    return list(map(Evaluation.model_validate, json.loads(file.read_bytes()))) if file.is_file() else []


def shown_loss(spec: Spec, loss: float, between: str = " ") -> str:
    """An `eval_loss` with its name, or the reward that it is minus."""
    return f"reward{between}{-loss:.4f}" if spec.chosen_objective.is_judged_by_reward else f"loss{between}{loss:.4f}"


def worse_warning(before: float, after: float, of_reward: bool) -> str | None:
    """From two values of `eval_loss`."""
    if after <= before:
        return None
    change = f"loss rose from {before:.4f} to {after:.4f}"
    if of_reward:
        change = f"reward fell from {-before:.4f} to {-after:.4f}"
    return f"This model is worse than the untuned one: the evaluation {change}."


def has_rollouts(metrics: Mapping[str, object]) -> bool:
    """Whether these are of scored rollouts, whose loss says nothing to a user."""
    return "no_advantage" in metrics or {"eval_reward", "eval_cut_off"} <= metrics.keys()


def comparison_warning(evaluations: list[Evaluation]) -> str | None:
    if len(evaluations) != 2 or not evaluations[0].metrics:
        return None
    before, after = (each.metrics for each in evaluations)
    return worse_warning(before["eval_loss"], after["eval_loss"], has_rollouts(after))


def metric_rows(evaluations: list[Evaluation]) -> list[list[str]]:
    """A name, each value and, for two, the change."""
    rows = []
    for name in evaluations[-1].metrics:
        is_shared = all(name in each.metrics for each in evaluations)  # a reward may give one model no verdict
        if not is_shared or (name == "eval_loss" and has_rollouts(evaluations[-1].metrics)):
            continue
        values = [each.metrics[name] for each in evaluations]
        shape = ".1%" if name.endswith(("accuracy", "_match", "cut_off")) or "recall" in name else ".4f"
        change = [f"{values[1] - values[0]:+{shape}}"] if len(values) == 2 else []
        rows.append([name.removeprefix("eval_").replace("_", " "), *(f"{each:{shape}}" for each in values), *change])
    return rows


def telling_answers(evaluations: list[Evaluation], count: int) -> list[tuple[Answer, ...]]:
    """The answers to the same prompt together: by turns one that gained the most, and one that is still the worst."""
    together = list(zip(*(each.answers for each in evaluations), strict=True))
    gained = sorted(range(len(together)), key=lambda at: together[at][0].score - together[at][-1].score)
    worst = sorted(range(len(together)), key=lambda at: together[at][-1].score)
    order = dict.fromkeys(at for pair in zip(gained, worst, strict=True) for at in pair)
    return [together[at] for at in list(order)[: max(count, 0)]]
