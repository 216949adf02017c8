"""From the rewards of a step's groups to each rollout's advantage, and its weight in the loss."""

import statistics
from collections.abc import Mapping, Sequence

_STEADYING = 1e-4  # added to the standard deviation, as in TRL


def total_reward(rewards: Mapping[str, float | None], weights: Mapping[str, float]) -> float | None:
    """None where no reward gave a verdict."""
    given = [value * weights.get(name, 1.0) for name, value in rewards.items() if value is not None]
    return sum(given) if given else None


def advantages(rewards: Sequence[float | None], scaled: bool) -> list[float]:
    """Within one group. A rollout with no reward has none, and no say in the others'."""
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [0.0] * len(rewards)
    mean, divisor = statistics.fmean(given), statistics.stdev(given) + _STEADYING if scaled else 1.0
    return [0.0 if reward is None else (reward - mean) / divisor for reward in rewards]


def token_weights(loss: str, lengths: Sequence[int], max_tokens: int) -> list[float]:
    """For each of a step's rollouts, what each of its sampled tokens counts for. The loss is their weighted sum."""
    if loss == "dapo":  # every token alike
        return [1 / sum(lengths)] * len(lengths)
    if loss == "dr_grpo":  # the same, by a divisor that does not move with the lengths
        return [1 / (len(lengths) * max_tokens)] * len(lengths)
    return [1 / (len(lengths) * length) for length in lengths]  # every rollout alike
