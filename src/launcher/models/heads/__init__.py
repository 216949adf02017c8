"""One file for each thing that can stand on a language model's last hidden states. An objective names one."""

from launcher.models.heads.base import Head
from launcher.plugins import choices
from launcher.spec.schema import Spec


def head_of(spec: Spec) -> Head:
    kind: type[Head] = choices(__name__, first="tokens")[spec.chosen_objective.head]
    return kind(spec)
