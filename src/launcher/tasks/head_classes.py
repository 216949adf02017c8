"""A classifier that has been trained keeps its classes, their order, and what a row's label is."""

from typing import Any

from launcher.data.formats import row_format_of
from launcher.data.parsing.fields import quoted
from launcher.errors import Refusal
from launcher.models.classifiers import PROBLEM_TYPES
from launcher.spec.schema import Spec


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def with_classes_of_head(spec: Spec, config: Any, of_adapter: dict[str, Any]) -> Spec:
    """`of_adapter` is what a starting adapter changes in the config."""
    objective, head = spec.chosen_objective, of_adapter if "id2label" in of_adapter else {}
    head = head or (vars(config) if is_classifier(config) else {})
    if not row_format_of(spec).classes or not head:
        return spec
    problem = next((name for name, theirs in PROBLEM_TYPES.items() if theirs == head.get("problem_type")), None)
    if problem and objective.problem == "auto":
        spec = spec.replace({"classify.problem": problem})
    numbered = {int(at): name for at, name in head["id2label"].items()}
    own = tuple(str(numbered[at]) for at in sorted(numbered))
    if own == tuple(f"LABEL_{at}" for at in range(len(own))):  # they were never named
        return spec
    if not (given := objective.named_classes):
        return spec.replace(objective.naming_classes(own))
    if any(name in own and own.index(name) != at for at, name in enumerate(given)):
        raise Refusal(
            f"classify.labels has the order {quoted(given)}, and the model's head (id2label) has {quoted(own)}.",
            "Its classes would swap their meanings. Keep the model's order, or leave classify.labels out.",
        )
    return spec
