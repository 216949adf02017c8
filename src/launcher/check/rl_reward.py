"""A reward for a model with random weights. Its own process imports this, so it imports nothing."""

from collections.abc import Callable


def high_tokens(completion_ids: list[list[int]], log_extra: Callable[[str, list[list[int]]], None]) -> list[float]:
    """The share of tokens from the upper half of a byte vocabulary. It also logs them, for a reference to replay."""
    log_extra("ids", completion_ids)
    return [sum(token > 130 for token in ids) / len(ids) for ids in completion_ids]
