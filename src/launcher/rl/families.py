"""From a step's rated rollouts to examples. Each holds a family: rollouts that compute their prompt once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launcher.data.examples import Example
from launcher.data.step_sources.base import Selection
from launcher.rl.rollouts import Rollout

# The flash kernel is given the prompt's keys and values anew for each rollout. They take an eighth of a token's room.
_KEYS_AND_VALUES = 8


class Rated(NamedTuple):
    """A rollout with its part in the loss."""

    rollout: Rollout
    advantage: float
    weight: float
    """Of each of its sampled tokens."""


def _without_repeats(group: Sequence[Rated]) -> list[Rated]:
    distinct: dict[tuple[object, ...], Rated] = {}
    for each in group:
        key = (tuple(each.rollout.ids), tuple(each.rollout.sampled), each.advantage)
        distinct[key] = each._replace(weight=each.weight + distinct[key].weight) if key in distinct else each
    return list(distinct.values())


def with_gradient(groups: list[list[Rated]], has_penalty: bool) -> list[list[Rated]]:
    """The same loss from fewer passes. Repeats are run once, and with no KL penalty, no advantage means no gradient."""
    useful = [[each for each in _without_repeats(group) if each.advantage or has_penalty] for group in groups]
    return list(filter(None, useful)) or [groups[0][:1]]  # so that the sampler is still checked


def _shared_tokens(first: Rollout, other: Rollout) -> int:
    """The prompt's last token is each rollout's own, since it predicts that rollout's first."""
    is_same = first.ids[: first.prompt_tokens] == other.ids[: other.prompt_tokens]
    return other.prompt_tokens - 1 if is_same else 0


def _cost(family: Sequence[Rated]) -> int:
    """The room that it takes in a micro-batch."""
    shared = family[0].rollout.prompt_tokens - 1
    return sum(len(each.rollout.ids) for each in family) - (len(family) - 1) * (shared - shared // _KEYS_AND_VALUES)


def _families(group: Sequence[Rated], room: int) -> Iterator[list[Rated]]:
    """Runs of rollouts that share a prompt and fit in that room. One that is larger goes alone."""
    family = [group[0]]
    for each in group[1:]:
        if not (_shared_tokens(family[0].rollout, each.rollout) and _cost([*family, each]) <= room):
            yield family
            family = []
        family.append(each)
    yield family


def _example(family: Sequence[Rated], trained_tokens: int) -> Example:
    first, *others = (each.rollout for each in family)
    fields = {
        "advantages": [each.advantage for each in family],
        "weights": [each.weight * trained_tokens for each in family],  # which the loop then divides by
        "sampled_logprobs": [logprob for each in family for logprob in each.rollout.logprobs],
    }
    return Example((first.tokens(), *(each.tokens(_shared_tokens(first, each)) for each in others)), fields)


def as_examples(groups: list[list[Rated]], budget: int, ranks: int) -> Selection:
    """A family stays within a micro-batch's `budget`, and small enough that every rank gets some."""
    room = min(budget, -(-sum(map(_cost, groups)) // ranks))
    families = [family for group in groups for family in _families(group, room)]
    trained_tokens = sum(len(each.rollout.logprobs) for group in groups for each in group)
    examples = [_example(family, trained_tokens) for family in families]
    return Selection.of(examples, [each.size for each in examples], list(map(_cost, families)))
