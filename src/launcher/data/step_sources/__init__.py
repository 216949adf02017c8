"""One file for each way of choosing a step's examples. An objective names the one that it needs."""

from launcher.data.step_sources.base import StepSource
from launcher.plugins import choices
from launcher.spec.schema import Spec


def step_source_of(spec: Spec) -> type[StepSource]:
    kind: type[StepSource] = choices(__name__, first="indexed")[spec.chosen_objective.step_source]
    return kind
