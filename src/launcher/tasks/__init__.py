"""`protocol.py` has the public `Task`. Each folder is a kind of task, with its model, its workload and its export."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.plugins import choices

if TYPE_CHECKING:
    from launcher.spec.schema import Spec
    from launcher.tasks.base import Kind


def kind_of(spec: Spec) -> Kind:
    """The built-in language model is asked last, and takes whatever no other kind does."""
    default, *others = (kind() for kind in choices(__name__, first="causal_lm", inner="kind").values())
    found: Kind = next((kind for kind in others if kind.serves(spec)), default)
    return found
