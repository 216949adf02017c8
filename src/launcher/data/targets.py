"""From the labels that rows have to what a classifier's loss takes: a class's number, a mark for each, or a score."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from launcher.data.classes import are_scores, number_classes
from launcher.data.parsing.fields import quoted
from launcher.errors import Refusal

SCORE_NAME = "score"
SEVERAL = "\0"
"""In front of a row's labels in JSON, where it has a list of them. They so stay one text, which can be counted."""


class Targets(NamedTuple):
    """What the survey of all labels gives."""

    problem: str
    classes: tuple[str, ...]
    by_label: dict[str, Any]
    """For each label as rows spell it: its class's number, a list of such numbers, or the score."""
    numbers: dict[str, int]
    """Of each spelling of a class."""


def _listed(label: str) -> list[str]:
    return json.loads(label.removeprefix(SEVERAL)) if label.startswith(SEVERAL) else [label]


def _score(label: str) -> float:
    try:
        score = float(label)
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise Refusal(
            f"the labels are taken for scores, and {quoted(_listed(label))} is no number with a decimal point.",
            "Mend those rows. If the labels are classes, set classify.problem=single_label.",
        )
    return score


def _several(trained: Counter[str], labels: set[str], listed: Sequence[str], of_data_set: Sequence[str]) -> Targets:
    lists = {label: _listed(label) for label in sorted(labels)}
    width, *others = {len(each) for each in lists.values()}
    if width > 1 and not others and {mark for each in lists.values() for mark in each} <= {"0", "1"}:
        names = tuple(listed) or tuple(map(str, range(width)))  # each row has a mark for every class
        if len(names) != width:
            raise Refusal(f"rows have a 0 or a 1 for each of {width} classes, and classify.labels has {len(names)}.")
        marked = {label: [at for at, mark in enumerate(marks) if mark == "1"] for label, marks in lists.items()}
        return Targets("multi_label", names, marked, {})
    counts = Counter[str]()
    for label, count in trained.items():
        counts.update(dict.fromkeys(lists[label], count))
    classes, numbers = number_classes(counts, {name for each in lists.values() for name in each}, listed, of_data_set)
    by_label = {label: sorted({numbers[name] for name in names}) for label, names in lists.items()}
    return Targets("multi_label", classes, by_label, numbers)


def _likely_problem(trained: Counter[str], has_classes: bool) -> str:
    lists = [label for label in trained if label.startswith(SEVERAL)]
    if lists and not any(map(_listed, lists)):
        raise Refusal(
            "some rows have an empty list for a label, and no row has a list of classes.",
            "classify.problem=single_label leaves those rows out, and multi_label trains them to have no class.",
        )
    return "multi_label" if lists else "regression" if not has_classes and are_scores(trained) else "single_label"


def find_targets(
    problem: str, trained: Counter[str], evaluated: Counter[str], listed: Sequence[str], of_data_set: Sequence[str]
) -> Targets:
    """The recipe's `listed` classes go before the data set's own."""
    labels = {*trained, *evaluated}
    problem = _likely_problem(trained, bool(listed or of_data_set)) if problem == "auto" else problem
    if problem == "multi_label":
        return _several(trained, labels, listed, of_data_set)
    if problem == "regression":
        if len(listed) > 1:
            raise Refusal("classify.labels lists classes, and classify.problem is regression.", "Unset one of them.")
        return Targets(problem, tuple(listed) or (SCORE_NAME,), {label: _score(label) for label in labels}, {})
    if any(label.startswith(SEVERAL) for label in labels):
        raise Refusal("the evaluation data has lists of labels, and each training row has one.")
    classes, numbers = number_classes(trained, evaluated, listed, of_data_set)
    return Targets(problem, classes, numbers, numbers)
