"""A plan's predicted speed, time and cost."""

import math
import statistics
import time
from functools import cache
from typing import Any

import torch

from launcher.hardware.helpers import own_helpers_paused
from launcher.hardware.inventory import Inventory
from launcher.plan.estimate.rates import CORE_FLOPS
from launcher.plan.estimate.time import RANGE, Step
from launcher.plan.schema import SamplingPlan
from launcher.spec.schema import Spec

_EVALUATION = 1 / 3  # of training on an example


@cache
def _core_flops(cores: int) -> float:
    """Of each core while all are busy, since two may be threads of one. It takes a few tenths of a second."""
    threads, rows, weights, times = torch.get_num_threads(), torch.ones(512, 768), torch.ones(1536, 768), []
    torch.set_num_threads(cores)
    with own_helpers_paused():
        for _ in range(15):
            started = time.perf_counter()
            rows @ weights.T
            times.append(time.perf_counter() - started)
    torch.set_num_threads(threads)
    return 2 * len(rows) * weights.numel() / statistics.median(times) / cores


def _steps(spec: Spec, step: Step, rows: int | None) -> int | None:
    if data := step.memory.workload.data:
        return data.steps
    if spec.train.steps or not rows:
        return spec.train.steps
    return math.ceil(math.ceil(rows * step.row_tokens / step.total_tokens) * (spec.train.epochs or 1))


def _sampling_plan(step: Step, seconds: float | None) -> SamplingPlan | None:
    load = step.memory.sampling
    if load is None:
        return None
    parts = load.parts(step.memory.layout, step.at_once)
    return SamplingPlan(
        engine=load.engine,
        at_once=step.at_once,
        cache_tokens=load.cache_tokens(step.at_once),
        page_tokens=load.page_tokens,
        pass_tokens=load.pass_tokens,
        longest=load.longest_prompt + load.asked.max_tokens,
        cache_bytes=round(parts["cache"]),
        engine_bytes=round(sum(parts.values())) - load.reward_model_bytes,
        sends_adapter=load.sends_adapter,
        shares_prompts=load.shares_prompts,
        seconds=seconds,
    )


def forecast(spec: Spec, inventory: Inventory, step: Step, rows: int | None) -> dict[str, Any]:
    """The plan's fields. `rows` is how many the data has, where it was counted and not tokenised."""
    if not step.trace.work:
        return {"sampling": _sampling_plan(step, None)}
    seconds, steps, data = step.seconds(), _steps(spec, step, rows), step.memory.workload.data
    sampling_share = step.sampling_seconds() / seconds
    if inventory.device_type == "cpu" and inventory.at_hand:
        seconds *= CORE_FLOPS / _core_flops(inventory.nodes[0].cores or 1)
    rate, total = step.total_tokens / seconds, steps and steps * seconds
    if total and data:  # before the first step and after the last
        total += 2 * _EVALUATION * data.eval_examples * step.example_tokens / rate
    known = inventory.device_type == "cpu" or all(card.tflops for card in inventory.cards)
    spread = RANGE[inventory.device_type] * (1 if known else 1.5)
    spread *= 2 if sampling_share else 1  # no published figure has been fitted to that part
    times = {"tokens_per_second": rate, "step_seconds": seconds, "total_seconds": total, "time_factor": spread}
    return times | {"sampling": _sampling_plan(step, sampling_share * seconds)}
