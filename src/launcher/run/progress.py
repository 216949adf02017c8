"""Steps in words: the same plain line in logs, under Slurm and off a terminal."""

import re
from collections import deque
from typing import Any

from launcher.run.evaluation import REWARD, has_rollouts
from launcher.units import duration

RECENT_STEPS = 20


class Pace:
    """Speed and time left, over the last few steps."""

    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.recent: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)

    def add(self, line: dict[str, Any]) -> None:
        self.recent.append(line)

    def summary(self) -> str:
        last = self.recent[-1]
        seconds = max(sum(line["seconds"] for line in self.recent), 1e-9)
        left = (self.total_steps - last["step"]) * seconds / len(self.recent)
        rate = sum(line["tokens"] for line in self.recent) / seconds
        outcome = f"loss {last['loss']:.4f}"
        if has_rollouts(last):  # the loss is about 0 by its construction, however well the model learns
            outcome = f"reward {last[REWARD]:.4f}" if REWARD in last else "no reward"
            outcome += f"  length {last['completion_tokens']:,.0f}"
            outcome += f"  {last['cut_off']:.0%} cut off" if last["cut_off"] else ""
        return f"{outcome}  {rate:,.0f} tokens/s  {duration(left)} left"

    def line(self) -> str:
        last = self.recent[-1]
        extras = f"  eval loss {float(last['eval_loss']):.4f}" if "eval_loss" in last else ""
        if has_rollouts(last) and "eval_reward" in last:
            extras = f"  eval reward {last['eval_reward']:.4f}"
        extras += f"  busiest expert {last['expert_imbalance']:.1f}x" if "expert_imbalance" in last else ""
        extras += "  skipped: fp16 overflow" if last.get("skipped") else ""
        return f"step {last['step']}/{self.total_steps}  {self.summary()}{extras}"


def read_lines(log: str) -> dict[str, Any]:
    """A `Summary`'s fields, from the lines that `Pace.line` wrote to a log."""
    found: dict[str, Any] = {}
    for line in re.finditer(r"(?m)^step (\d+)/(\d+)  .*", log):
        found |= {"step": int(line[1]), "steps": int(line[2]), "progress": line[0]}
        for name, value in re.findall(r"  ((?:eval )?(?:loss|reward)) (\S+)", line[0]):
            found[name.replace(" ", "_")] = float(value)
            found |= {"eval_step": int(line[1])} if name.startswith("eval") else {}
    return found
