"""On-policy distillation's steps: in some or all rows, the student's own answer takes the place of the data's."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from launcher.data.examples import Example, Tokens
from launcher.data.step_sources.base import Selection
from launcher.rl.log import write_rollouts
from launcher.rl.rollouts import Rollout
from launcher.rl.sources.base import EVALUATION, Sampled, length_metrics


def _prompt(example: Example) -> Tokens:
    """All before its last response."""
    (sequence,) = example.sequences
    end = sequence.response_start if sequence.loss_mask.any() else None
    return sequence._replace(ids=sequence.ids[:end], loss_mask=sequence.loss_mask[:end])


class StudentSamples(Sampled):
    """The sampled rows are evenly spread over the run's shuffled order, so any stretch of it has the asked share."""

    def _with_samples(self, rows: Selection, step: int, rows_before: int) -> tuple[Selection, list[Rollout]]:
        examples, share = list(rows), self.sampling.share
        counts = [math.floor((rows_before + place) * share + 1e-9) for place in range(len(rows) + 1)]
        places = np.flatnonzero(np.diff(counts)).tolist()

        def sample(own: list[int]) -> dict[int, Rollout]:
            rollouts = [
                Rollout.after(self.turns.exact(_prompt(examples[place])), (self.spec.train.seed, step, place))
                for place in own
            ]
            completions = self.engine.generate([each.request(self.sampling.max_tokens) for each in rollouts])
            for rollout, completion in zip(rollouts, completions, strict=True):
                rollout.add_turn(completion, self.turns)
            return dict(zip(own, rollouts, strict=True))

        rollouts = self.shared_out(places, sample) if places else []
        for place, rollout in zip(places, rollouts, strict=True):
            examples[place] = Example((rollout.tokens(),), {"sampled_logprobs": rollout.logprobs})
        return Selection.of(examples, [each.size for each in examples]), rollouts

    def step(self, number: int) -> Selection:
        self.line = {}
        rows_before = (number - 1) * (self.spec.train.global_batch_size or 1)
        examples, rollouts = self._with_samples(super().step(number), number, rows_before)
        self.line |= length_metrics(rollouts) if rollouts else {}
        if self.group.is_first:
            texts = [
                (self.turns.text(each.ids[: each.prompt_tokens]), each.messages[0]["content"]) for each in rollouts
            ]
            lines = [[{"prompt": prompt, "completion": completion, "reward": None}] for prompt, completion in texts]
            write_rollouts(self.worker.strategy.folder, lines, number, self.total_steps)
        return examples

    def evaluate(self, held_out: Selection, means: Callable[[Selection], dict[str, float]]) -> dict[str, float]:
        return {"loss": means(self._with_samples(held_out, EVALUATION, 0)[0])["loss"]}
