"""The built-in rewards, which compare a rollout's last turn with the row's expected answer."""

import re


def exact(answer: str, expected: str) -> float:
    return float(answer.strip() == expected.strip())


def by_pattern(pattern: re.Pattern[str], answer: str, expected: str) -> float:
    """An expected answer in which the pattern finds nothing is taken whole, as a bare number beside `\\boxed{}` is."""
    wanted, found = (pattern.findall(text)[-1:] for text in (expected, answer))
    return float(found == (wanted or [expected.strip()]))
