"""How a run's steps and learning rates are counted. Imported recipes round as their own trainer does."""

import math
from dataclasses import dataclass
from typing import Literal

ConventionName = Literal["launch", "axolotl", "llama_factory"]


@dataclass(frozen=True)
class Convention:
    """One value of `train.convention`. The defaults are our own."""

    warms_up_from_zero: bool = False
    """Whether step 1 has a rate of 0, as in transformers' schedules."""
    rounds_warmup_down: bool = False
    shortest_warmup: int = 1
    rounds_shares_up: bool = False
    """Of the held-out examples and of an interval's steps. Otherwise they go to the nearest."""
    counts_steps_by_examples: bool = False
    """As if no epoch ended with a smaller step."""
    wsd_falls_as_cosine: bool = False
    """Over the last two thirds of the steps after the warm-up, whatever `train.decay_share` is."""

    def rounded(self, amount: float) -> int:
        return math.ceil(round(amount, 9)) if self.rounds_shares_up else round(amount)


CONVENTIONS: dict[ConventionName, Convention] = {
    "launch": Convention(),
    "axolotl": Convention(
        warms_up_from_zero=True,
        rounds_warmup_down=True,
        shortest_warmup=2,
        rounds_shares_up=True,
        counts_steps_by_examples=True,
    ),
    "llama_factory": Convention(warms_up_from_zero=True, rounds_shares_up=True, wsd_falls_as_cosine=True),
}
