"""The learning rate of each step, and which steps evaluate or save."""

import math

from launcher.data.step_sources.base import StepSource
from launcher.spec.quantities import period
from launcher.spec.schema import Train


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


def _wsd(train: Train, step: int, warmup: int, horizon: int) -> float:
    if train.counting.wsd_falls_as_cosine:
        stable_until = warmup + (horizon - warmup) // 3
        return _cosine(min(1.0, max(0, step - 1 - stable_until) / max(1, horizon - stable_until)))
    falling = max(1, round(train.decay_share * horizon))
    return min(1.0, max(horizon - step + 1, 0) / falling)


def learning_rate(train: Train, step: int, total_steps: int) -> float:
    """Steps count from 1. In our own convention, no step is wasted on a rate of 0 at either end."""
    peak, horizon = train.lr or 0.0, train.decay_steps or total_steps
    warmup = train.warmup_steps(total_steps)
    if step <= warmup:
        return peak * (step - train.counting.warms_up_from_zero) / warmup
    done = min(1.0, (step - 1 - warmup) / max(1, horizon - warmup))
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": _cosine(done), "wsd": _wsd(train, step, warmup, horizon)}
    return train.min_lr + (peak - train.min_lr) * shares[train.schedule]


def is_due(interval: str, step: int, source: StepSource, seconds_since_last: float) -> bool:
    amount, unit = period(interval)
    if unit == "seconds":
        return seconds_since_last >= amount
    steps = {"steps": 1, "epochs": source.steps_per_epoch, "runs": source.total_steps}[unit]
    return step % max(1, source.spec.train.counting.rounded(amount * steps)) == 0


def describe_extension(old: Train, new: Train, step: int, old_steps: int, new_steps: int) -> str:
    lr = learning_rate(new, step + 1, new_steps)
    told = f"The run now has {new_steps:,} steps instead of {old_steps:,}."
    if new.schedule == "constant":
        return f"{told} The learning rate is constant, at {lr:.3g}."
    if new.decay_steps:
        return (
            f"{told} The {new.schedule} schedule still ends at step {new.decay_steps:,}; "
            f"the next step's learning rate is {lr:.3g}."
        )
    return (
        f"{told} The {new.schedule} schedule is stretched to the new end, so the learning rate goes from "
        f"{learning_rate(old, step, old_steps):.3g} in step {step:,} to {lr:.3g} in the next."
    )
