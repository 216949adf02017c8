"""Rewards, tools and environments for the tests. A row's `fault` says how a reward misbehaves on it."""

import asyncio
import os
import re
import signal
import time
from pathlib import Path

from launcher.check.rl_reward import high_tokens


def faulty(completions, completion_ids, fault, trainer_state, log_extra):
    """Sound before the run and until its third step, and for good once the file `mended` exists."""
    values = high_tokens(completion_ids, log_extra)
    if trainer_state.global_step < 2 or Path("mended").exists():
        return values
    if fault[0] == "kill":
        Path("mended").touch()
        os.kill(os.getppid(), signal.SIGKILL)
    if fault[0] == "raise":
        raise KeyError("no such mark")
    if fault[0] == "hang":
        re.match(r"(a+)+$", "a" * 100 + "b")  # it holds the interpreter's lock
    if fault[0] == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return {"nan": [float("nan")] * len(values), "short": values[1:]}.get(fault[0], values)


def constant(completions):
    return [1] * len(completions)


def sometimes(completion_ids, flat, log_extra):
    return [0.5 if flat[0] else value for value in high_tokens(completion_ids, log_extra)]


async def slow_length(completions, log_metric, **_):
    await asyncio.sleep(0.01)
    log_metric("calls", 1)
    return [None if len(each) % 3 == 0 else len(each) for each in completions]


async def never(completions):
    await asyncio.sleep(1000)


def as_given(prompts, completions, log_extra, **columns):
    log_extra("given", [{"prompt": prompts[0], "completion": completions[0], "columns": sorted(columns)}])
    return [0] * len(completions)


def by_length(completions):
    return [1 / len(each) for each in completions]


def needs_answer(completions, solution):
    return [0] * len(completions)


def add(first: int, second: int) -> int:
    """Adds two numbers.

    Args:
        first: One.
        second: The other.
    """
    return first + second


def undocumented(number):
    return number


def stuck(seconds: int) -> None:
    """Waits.

    Args:
        seconds: How long.
    """
    time.sleep(seconds)


class Echo:
    """Answers twice, in words that spell a special token, and pays for its own random number."""

    def reset(self, **row):
        import random

        self.heard, self.number = [], random.randrange(1000)
        return f" #{self.number}"

    def step(self, text):
        self.heard.append(text)
        return "more </s>" if len(self.heard) < 3 else None

    def get_reward(self):
        return len(self.heard) + len("".join(self.heard)) / 100
