"""Values that carry a unit: intervals such as `30min`, and the warm-up."""

import math
import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator

from launcher.settings import Expects

_QUANTITY = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z%]*)")
_SECONDS = {"s": 1, "sec": 1, "min": 60, "h": 3600}


class Period(NamedTuple):
    """An interval, parsed. A percentage is a share of `runs`."""

    amount: float
    unit: Literal["steps", "epochs", "seconds", "runs"]


def _split(text: str) -> tuple[float, str]:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match:
        raise ValueError("not a number with a unit")
    return float(match[1]), match[2]


def period(text: str) -> Period:
    if text == "never":
        return Period(math.inf, "seconds")
    amount, unit = _split(text)
    if amount > 0:
        if unit in ("step", "steps") and amount.is_integer():
            return Period(amount, "steps")
        if unit in ("epoch", "epochs"):
            return Period(amount, "epochs")
        if unit == "%" and amount <= 100:
            return Period(amount / 100, "runs")
        if unit in _SECONDS:
            return Period(amount * _SECONDS[unit], "seconds")
    raise ValueError("not an interval")


def seconds(text: str) -> float:
    amount, unit = period(text)
    if unit != "seconds" or math.isinf(amount):
        raise ValueError("not a time")
    return amount


def warmup_steps(text: str, horizon: int, rounds_down: bool = False) -> int:
    amount, unit = _split(text)
    rounded = math.floor if rounds_down else math.ceil
    if unit == "%" and amount <= 100:
        return rounded(round(horizon * amount / 100, 9))
    if not unit and amount < 1:
        return rounded(round(horizon * amount, 9))
    if unit in ("", "step", "steps") and amount.is_integer() and (unit or "." not in text):
        return int(amount)
    raise ValueError("not a warm-up")


def _interval(text: str) -> str:
    period(text)
    return text


def _time(text: str) -> str:
    seconds(text)
    return text


def _warmup(text: str) -> str:
    warmup_steps(text, 1)
    return text


Interval = Annotated[
    str, AfterValidator(_interval), Expects("an interval such as 500steps, 1epoch, 25% or 30min, or never")
]
Time = Annotated[str, AfterValidator(_time), Expects("a time such as 90s, 10min or 1h")]
Warmup = Annotated[str, AfterValidator(_warmup), Expects("steps (20steps) or a share of the schedule (10%, 0.1)")]
