"""GRPO's steps: a group of scored rollouts for each prompt."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from launcher.data.order import Order
from launcher.data.step_sources.base import Selection, Worker
from launcher.errors import StepFailed
from launcher.rewards.client import UserCode, reward_names
from launcher.rewards.messages import Chat, Problem
from launcher.rl.advantages import advantages, token_weights, total_reward
from launcher.rl.advice import Adviser
from launcher.rl.families import Rated, as_examples, with_gradient
from launcher.rl.log import write_rollouts
from launcher.rl.rollouts import Player, Rollout
from launcher.rl.sources.base import EVALUATION, Sampled, length_metrics
from launcher.run.evaluation import REWARD

Groups = list[list[Rollout]]


def _as_text(messages: Chat) -> str:
    if len(messages) == 1:
        return str(messages[0]["content"])
    return "\n".join(f"[{message['role']}] {message['content']}" for message in messages)


def _means(named_values: Iterable[tuple[str, float | None]]) -> dict[str, float]:
    """Each over the values that are given."""
    columns = defaultdict(list)
    for name, value in named_values:
        if value is not None:
            columns[name].append(value)
    return {name: statistics.fmean(values) for name, values in columns.items()}


class ScoredGroups(Sampled):
    """A rollout's seed is the run's, the step, the draw, its prompt's place in that draw, and its number."""

    def start(self, worker: Worker) -> None:
        self.rl, self.adviser = self.spec.get("rl"), Adviser(self.spec)
        self.weights = dict(zip(reward_names(self.spec), self.rl.reward_weights, strict=False))
        code, reward_models = UserCode(self.spec, worker.heartbeat), self.policy.reward_models(worker)
        self.to_close.append(code)
        super().start(worker)
        self.player = Player(self.spec, self.engine, self.turns, code, reward_models)
        # Prompts that stand in for others come in an order of their own, so the run's stays as it is.
        reshuffled = self.spec.train.model_copy(update={"seed": self.spec.train.seed + 2**32, "shuffle": True})
        self.spare_order = Order(self.examples.sizes, reshuffled, self.mixture)

    def _sample(self, prompts: Selection, size: int, step: int, draw: int = 0) -> Groups:
        def sample(places: list[int]) -> dict[int, list[Rollout]]:
            examples = dict(zip(places, prompts.take(places), strict=True))
            seed = (self.spec.train.seed, step, draw)
            problems = {
                place: Problem.of(example.fields, self.policy.where(prompts, place), (*seed, place))
                for place, example in examples.items()
            }
            tokens = {place: self.turns.exact(example.sequences[0]) for place, example in examples.items()}
            return self.player.groups(problems, tokens, size, step, self.total_steps)

        return self.shared_out(range(len(prompts)), sample)

    def _reward(self, rollout: Rollout) -> float | None:
        return total_reward(rollout.rewards, self.weights)

    def _advantages(self, group: Sequence[Rollout]) -> list[float]:
        scaled = self.rl.loss != "dr_grpo" if self.rl.scale_advantages == "auto" else self.rl.scale_advantages
        return advantages([self._reward(each) for each in group], scaled)

    def _resampled(self, groups: Groups, step: int) -> Groups:
        """With other prompts' groups in place of those that have no advantage."""
        groups = list(groups)
        for draw in range(1, self.rl.resample + 1):
            flat = [place for place, group in enumerate(groups) if not any(self._advantages(group))]
            if not flat:
                break
            spare = self.examples.take(self.spare_order.step((step - 1) * self.rl.resample + draw)[: len(flat)])
            for place, group in zip(flat, self._sample(spare, self.rl.group_size, step, draw), strict=False):
                groups[place] = group
        return groups

    def _reward_metrics(self, groups: Groups) -> dict[str, float]:
        rollouts = [each for group in groups for each in group]
        metrics = _means((REWARD, self._reward(each)) for each in rollouts)
        metrics |= _means((f"reward_{name}", value) for each in rollouts for name, value in each.rewards.items())
        metrics |= _means((f"logged_{name}", value) for group in groups for name, value in group[0].logged.items())
        if self.rl.tools or self.rl.environment:
            metrics |= _means((name, getattr(each, name)) for each in rollouts for name in ("turns", "tool_errors"))
        return metrics | length_metrics(rollouts)

    def _logged(self, group: Sequence[Rollout]) -> list[dict[str, Any]]:
        return [
            each.extras
            | {"prompt": _as_text(each.prompt), "completion": _as_text(each.messages), "reward": self._reward(each)}
            | {"rewards": each.rewards, "advantage": advantage, "tokens": len(each.logprobs), "cut_off": each.cut_off}
            for each, advantage in zip(group, self._advantages(group), strict=True)
        ]

    def _examples(self, groups: Groups) -> Selection:
        lengths = [len(each.logprobs) for group in groups for each in group]
        weights = iter(token_weights(self.rl.loss, lengths, self.rl.max_tokens))
        rated = [list(map(Rated, group, self._advantages(group), weights)) for group in groups]
        budget = min(rank.micro_batch_tokens for rank in self.plan.ranks) * self.plan.context_size
        worth_running = with_gradient(rated, has_penalty=self.spec.needs_reference)
        return as_examples(worth_running, budget if self.engine_plan.shares_prompts else 0, self.plan.mesh.data_groups)

    def step(self, number: int) -> Selection:
        self.line = {}
        drawn = self._sample(super().step(number), self.rl.group_size, number)
        groups = self._resampled(drawn, number)
        # The reward is that of the step's own prompts. Those that replace some are chosen for having a mixed one.
        self.line |= self._reward_metrics(drawn)
        self.line["no_advantage"] = statistics.fmean(not any(self._advantages(group)) for group in groups)
        self.line["tokens"] = sum(group[0].prompt_tokens + sum(len(each.sampled) for each in group) for group in groups)
        if self.group.is_first:
            write_rollouts(
                self.worker.strategy.folder, [self._logged(group) for group in groups], number, self.total_steps
            )
        if advice := self.adviser.after_step(self.line):
            self.worker.note(advice)
        return self._examples(groups)

    def evaluate(self, held_out: Selection, means: Callable[[Selection], dict[str, float]]) -> dict[str, float]:
        metrics = self._reward_metrics(self._sample(held_out, self.rl.eval_samples, EVALUATION))
        if REWARD not in metrics:
            raise StepFailed(
                "no reward gives a verdict on any held-out prompt.", "Mend the rewards, or set eval.size=0."
            )
        # Whatever keeps the best checkpoint, or runs out of patience, goes by the lowest loss.
        return {"loss": -metrics[REWARD], **metrics}
