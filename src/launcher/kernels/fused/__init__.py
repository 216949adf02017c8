"""`speed.fused`: one file for each run of small kernels that becomes a single one."""

from collections.abc import Sequence
from typing import Any

from launcher.kernels.fused.attention import Attention
from launcher.kernels.fused.base import Fusion
from launcher.kernels.fused.lora import Lora
from launcher.kernels.fused.loss import Loss
from launcher.kernels.fused.mlp import GatedMlp
from launcher.kernels.fused.norms import Norms
from launcher.kernels.fused.rope import Rope

FUSIONS: tuple[type[Fusion], ...] = (Norms, Rope, GatedMlp, Lora, Loss, Attention)


def attach(model: Any, names: Sequence[str] | None = None) -> dict[str, Fusion]:
    """Those of `names`, or of all, that the `LanguageModel` has a use for. Each is off until it is switched on."""
    fusions = [kind() for kind in FUSIONS if names is None or kind.name in names]
    return {fusion.name: fusion for fusion in fusions if fusion.attach(model)}
