"""Saying early, and once, why a run learns nothing."""

from collections.abc import Mapping

from launcher.run.evaluation import REWARD
from launcher.spec.schema import Spec

_FLAT_STEPS = 3
_MOSTLY = 0.9


class Adviser:
    """Give `after_step` each step's metrics, and show what it returns."""

    def __init__(self, spec: Spec) -> None:
        self.rl, self.flat_steps, self.has_spoken = spec.get("rl"), 0, False

    def _why(self, metrics: Mapping[str, float]) -> str | None:
        rl = self.rl
        if REWARD not in metrics:
            return "No reward gives a verdict: each returns None. `exact` and `pattern` need an answer in each row."
        if metrics["cut_off"] >= _MOSTLY:
            return (
                f"{metrics['cut_off']:.0%} of the rollouts are cut off, at rl.max_tokens={rl.max_tokens}. "
                "Raise that, or ask for shorter answers with rl.system_prompt."
            )
        if self.flat_steps < _FLAT_STEPS:
            return None
        return (
            f"It has been so for {self.flat_steps} steps, at a mean reward of {metrics[REWARD]:.3g}. Read "
            "rollouts.jsonl. If the model never succeeds, give partial credit, use easier rows or fine-tune it first. "
            "If it always does, use harder rows. A larger rl.group_size or rl.temperature makes rollouts differ more."
        )

    def after_step(self, metrics: Mapping[str, float]) -> str | None:
        self.flat_steps = self.flat_steps + 1 if metrics["no_advantage"] == 1 else 0
        why = self._why(metrics) if self.flat_steps and not self.has_spoken else None
        self.has_spoken |= why is not None
        return why and f"Nothing is learned, because within each group all rewards are equal. {why}"
