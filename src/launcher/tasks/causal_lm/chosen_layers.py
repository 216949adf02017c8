"""Settings that tell one block from another, made to hold on the planner's model, which lacks most of its blocks."""

import re
from collections.abc import Iterable
from typing import Any

from launcher.models.adapters import matches, refuse_unmatched
from launcher.models.partial import chosen_weights
from launcher.spec.schema import Spec


def _one_pattern(names: Iterable[str]) -> str:
    return f"^({'|'.join(map(re.escape, sorted(names)))})$"


def by_full_names(spec: Spec, whole: Any) -> tuple[Spec, set[str]]:
    """With each such setting as one pattern of what it names in the `whole` model, and those weights and modules."""
    if spec.model.train_only:
        weights = chosen_weights(whole, spec.model.train_only)
        return spec.replace({"model.train_only": (_one_pattern(weights),)}), weights
    changes, chosen, modules = {}, set[str](), [name for name, _ in whole.named_modules() if name]
    for key in ("lora.targets", "lora.also_train") if spec.method != "full" else ():
        particular = [each for each in spec.get(key) if re.search(r"^\^|(^|\.)\d+(\.|$)", each)]
        if particular:
            refuse_unmatched(key, particular, modules)
            named = {name for name in modules if matches(name, particular)}
            changes[key] = (*(each for each in spec.get(key) if each not in particular), _one_pattern(named))
            chosen |= named
    return spec.replace(changes), chosen
