"""torch's fused AdamW."""

from typing import Any

from launcher.optimizers.base import Optimizer


class AdamW(Optimizer):
    """torch's own, which is the default."""

    moments = ("exp_avg", "exp_avg_sq")
    smaller = "adamw_8bit"

    def build(self, groups: list[dict[str, Any]], betas: tuple[float, float]) -> Any:
        import torch

        return torch.optim.AdamW(groups, lr=0.0, betas=betas, fused=True)
