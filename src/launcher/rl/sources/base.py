"""What the step sources that sample share: an engine, dealing out the prompts, and the guard on the sampler."""

from __future__ import annotations

import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from launcher.data.examples import Example, Tokens
from launcher.data.order import Mixture
from launcher.data.step_sources.base import Selection, Worker
from launcher.data.step_sources.indexed import Indexed
from launcher.errors import Refusal, StepFailed
from launcher.plan.schema import Plan
from launcher.rl.engines import make_engine
from launcher.rl.engines.base import Request, Setup
from launcher.rl.rollouts import RewardModel, Rollout
from launcher.rl.turns import Turns
from launcher.rl.weights import Weights
from launcher.spec.schema import Spec

T = TypeVar("T")
EVALUATION = 0
"""In place of the step, in the seeds of held-out prompts. So each evaluation has the same luck."""
_EXACT_GAP, _ROUNDED_GAP = 0.01, 0.1


class Policy(Protocol):
    """What a source needs of the task."""

    plan: Plan

    def turns(self) -> Turns: ...

    def weights(self, worker: Worker) -> Weights: ...

    def reward_models(self, worker: Worker) -> dict[str, RewardModel]: ...

    def where(self, examples: Selection, place: int) -> str:
        """The file and line of one of these."""


def length_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The sampled tokens' mean surprisal is an unbiased estimate of the entropy, and any engine can give it."""
    lengths = [len(each.logprobs) for each in rollouts]
    return {
        "completion_tokens": statistics.fmean(lengths),
        "longest_completion": max(lengths),
        "cut_off": statistics.fmean(each.cut_off for each in rollouts),
        "entropy": -sum(sum(each.logprobs) for each in rollouts) / sum(lengths),
    }


class Sampled(Indexed):
    """Rows come in the usual order, and their rollouts follow from the weights and the seeds. So it has no state."""

    checks_passes = True

    def __init__(self, examples: Selection, spec: Spec, mixture: Mixture, policy: Policy) -> None:
        super().__init__(examples, spec, mixture)
        sampling, plan = spec.chosen_objective.sampling, policy.plan
        assert sampling and plan.sampling
        self.policy, self.plan, self.sampling, self.updates = policy, plan, sampling, sampling.updates
        self.engine_plan, self.line = plan.sampling, dict[str, float]()
        self.to_close: list[Any] = []

    @property
    def most_examples(self) -> int:
        return (self.spec.train.global_batch_size or 1) * self.sampling.group_size

    def largest(self) -> Selection:
        longest = self.plan.model.smallest_micro_batch
        full = Example((Tokens(np.zeros(longest, np.int32), np.arange(longest) > 0),))
        return Selection.of([full] * self.most_examples, [longest] * self.most_examples)

    def start(self, worker: Worker) -> None:
        self.worker, self.group, self.turns = worker, worker.strategy.group, self.policy.turns()
        setup = Setup(self.spec, self.engine_plan, self.policy.weights(worker), self.turns.stop_ids, worker.heartbeat)
        self.engine = make_engine(setup)
        self.to_close.append(self.engine)
        with self.engine.awake():  # which takes all the memory that sampling will
            self.engine.generate([Request(tuple(next(iter(self.examples)).sequences[0].ids[:2].tolist()), 1, (0,))])

    def close(self) -> None:
        for each in self.to_close:
            each.close()

    def shared_out(self, places: Sequence[int], sample: Callable[[list[int]], dict[int, T]]) -> list[T]:
        """Each rank samples for some of the places, with its engine awake. Then every rank has all the results."""
        started = time.perf_counter()
        found: dict[int, T] | tuple[str, ...]
        try:
            with self.engine.awake():
                found = sample(list(places[self.group.rank :: self.group.size]))
        except Refusal as refusal:
            traceback.print_exc()  # into this rank's log, with the frames of the user's code
            found = (refusal.problem, *refusal.details)
        with self.worker.waiting():
            parts = self.group.gather(found)
        if failure := next((part for part in parts if isinstance(part, tuple)), None):
            raise StepFailed(*failure)
        self.line["sampling_seconds"] = self.line.get("sampling_seconds", 0) + time.perf_counter() - started
        results = {place: each for part in parts if isinstance(part, dict) for place, each in part.items()}
        return [results[place] for place in places]

    def _largest_gap(self) -> float:
        asked, spec, plan = self.spec.get("rl.max_logprob_gap"), self.spec, self.plan
        is_rounded = plan.precision != "fp32" or spec.method == "lora_int8"
        is_rounded |= plan.device_type == "cuda" and spec.speed.tf32
        return float(asked) if asked != "auto" else _ROUNDED_GAP if is_rounded else _EXACT_GAP

    def check(self, means: Mapping[str, float], step: int) -> None:
        if means.get("sampled") == 0:  # the share of the targets, where some are the data's own
            return
        self.line["logprob_gap"] = gap = means["logprob_gap"] / means.get("sampled", 1.0)
        if gap > self._largest_gap():
            other = " Try rl.engine=builtin." if self.engine_plan.engine != "builtin" else ""
            raise StepFailed(
                f"in step {step}, the sampler disagrees with the trainer: logprob_gap is {gap:.3g}, and "
                f"rl.max_logprob_gap allows {self._largest_gap():g}.",
                f"They do not run the same model, so the gradient would be wrong, and it was not applied.{other}",
                "If it is only rounding, as with a mixture of experts in 16 bits, raise rl.max_logprob_gap.",
            )

    def metrics(self) -> dict[str, float]:
        return self.line
