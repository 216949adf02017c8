"""What a worker and the process with the user's code tell each other."""

from typing import Any, NamedTuple

Chat = list[dict[str, Any]]
Episode = tuple[int, int]
"""A rollout: its prompt's place among those that are being sampled, and its number in that group."""


class Problem(NamedTuple):
    """One row, as rewards and environments see it."""

    where: str
    messages: Chat
    as_text: bool
    """Whether rewards get its prompt and completions as text, and not as messages."""
    expected: str | None
    columns: dict[str, Any]
    seed: tuple[int, ...] = ()
    """Python's and NumPy's generators start from it in each call, so that a rank's other work does not matter."""

    @classmethod
    def of(cls, fields: Any, where: str, seed: tuple[int, ...] = ()) -> "Problem":
        """From an example of the row format `prompts`."""
        return cls(where, fields["messages"], fields["as_text"], fields["expected"], fields["columns"], seed)


class Said(NamedTuple):
    """A turn of the model's that has ended."""

    episode: Episode
    problem: Problem
    turn: int
    text: str
    calls: list[dict[str, Any]]
    """Each has a `name` and `arguments`."""


class Group(NamedTuple):
    """The rollouts of one prompt, to be scored."""

    place: int
    problem: Problem
    completions: list[Chat]
    completion_ids: list[list[int]]


class Scores(NamedTuple):
    """Of one group."""

    rewards: dict[str, list[float | None]]
    metrics: dict[str, float]
    """What the rewards gave to `log_metric`."""
    extras: dict[str, list[Any]]
    """And to `log_extra`."""
