"""Sampling rollouts turn by turn, and scoring them. All of it is one rank's own work."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from launcher.data.examples import Tokens
from launcher.data.media.items import Media
from launcher.errors import Refusal
from launcher.rewards.client import UserCode
from launcher.rewards.messages import Chat, Episode, Group, Problem, Said
from launcher.rl.engines.base import Completion, Engine, Request
from launcher.rl.turns import Turns
from launcher.spec.schema import Spec

RewardModel = Callable[[Chat], float]


@dataclass
class Rollout:
    """One prompt with all that followed it. Tokens are only ever appended, so those that train are those sampled."""

    ids: list[int]
    seed: tuple[int, ...]
    prompt_tokens: int
    prompt: Chat = field(default_factory=list)
    media: tuple[Media, ...] = ()
    """The prompt's images and recordings."""
    sampled: list[bool] = field(default_factory=list)
    """For each token after the prompt. What tools and environments say is not."""
    logprobs: list[float] = field(default_factory=list)
    """For each sampled token."""
    messages: Chat = field(default_factory=list)
    cut_off: bool = False
    tool_errors: int = 0
    rewards: dict[str, float | None] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def after(cls, prompt: Tokens, seed: tuple[int, ...]) -> "Rollout":
        return cls(prompt.ids.tolist(), seed, len(prompt.ids), media=prompt.media)

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    def request(self, max_tokens: int) -> Request:
        return Request(tuple(self.ids), max_tokens - len(self.sampled), self.seed, self.media)

    def add_turn(self, completion: Completion, turns: Turns) -> list[dict[str, Any]]:
        """Returns its tool calls."""
        self.cut_off = completion.ids[-1] not in turns.stop_ids
        calls = [] if self.cut_off else turns.calls(self.ids, completion.ids)
        message: dict[str, Any] = {"role": "assistant", "content": turns.text(completion.ids)}
        if calls:
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        self.messages.append(message)
        self.ids += completion.ids
        self.sampled += [True] * len(completion.ids)
        self.logprobs += completion.logprobs
        return calls

    def tokens(self, shared: int = 0) -> Tokens:
        return Tokens(
            np.array(self.ids, np.int32), np.array([False] * self.prompt_tokens + self.sampled), shared, self.media
        )


class Player:
    """Plays groups of rollouts to their end, with the user's tools and environment, and has them scored."""

    def __init__(
        self, spec: Spec, engine: Engine, turns: Turns, code: UserCode, reward_models: dict[str, RewardModel]
    ) -> None:
        self.spec, self.rl = spec, spec.get("rl")
        self.engine, self.turns, self.code, self.reward_models = engine, turns, code, reward_models

    def _begin(self, problems: dict[int, Problem], prompts: dict[int, Tokens], size: int) -> dict[Episode, Rollout]:
        episodes = [((place, number), problem) for place, problem in problems.items() for number in range(size)]
        additions = self.code.call("begin", episodes) if self.rl.environment else [""] * len(episodes)
        rollouts = {}
        for ((place, number), problem), addition in zip(episodes, additions, strict=True):
            ids, media, (*earlier, last) = prompts[place].ids.tolist(), prompts[place].media, problem.messages
            if addition and media:
                raise Refusal(
                    f"the environment's reset adds text to the prompt of {problem.where}, "
                    "which has an image or a recording.",
                    "Put that text in the rows, and return nothing from reset.",
                )
            messages = [*earlier, last | {"content": last["content"] + addition}]
            if addition and len(ids := self.turns.prompt(messages)) > self.spec.data.max_length:
                raise Refusal(
                    f"with what the environment's reset adds, the prompt of {problem.where} has {len(ids):,} tokens.",
                    f"Raise data.max_length, which is {self.spec.data.max_length:,}.",
                )
            rollouts[place, number] = Rollout(list(ids), (*problem.seed, number), len(ids), messages, media)
        return rollouts

    def _go_on(self, rollout: Rollout, said: Said, replies: Chat) -> bool:
        """Adds the replies to a turn, and returns whether the model speaks again."""
        rollout.tool_errors += sum(reply.pop("failed", False) for reply in replies)
        if not replies:
            return False
        following = self.turns.following(said.calls, replies)
        rollout.cut_off = len(rollout.sampled) + len(following) >= self.rl.max_tokens or said.turn == self.rl.max_turns
        if not rollout.cut_off:
            rollout.messages += replies
            rollout.ids += following
            rollout.sampled += [False] * len(following)
        return not rollout.cut_off

    def _play(self, rollouts: dict[Episode, Rollout], problems: dict[int, Problem]) -> None:
        running = list(rollouts)
        while running:
            completions = self.engine.generate([rollouts[each].request(self.rl.max_tokens) for each in running])
            ended = []
            for episode, completion in zip(running, completions, strict=True):
                rollout = rollouts[episode]
                calls, text = rollout.add_turn(completion, self.turns), rollout.messages[-1]["content"]
                if not rollout.cut_off and (calls or self.rl.environment):
                    ended.append(Said(episode, problems[episode[0]], rollout.turns, text, calls))
            answered = zip(ended, self.code.call("reply", ended) if ended else [], strict=True)
            running = [said.episode for said, replies in answered if self._go_on(rollouts[said.episode], said, replies)]

    def groups(
        self, problems: dict[int, Problem], prompts: dict[int, Tokens], size: int, step: int, total_steps: int
    ) -> dict[int, list[Rollout]]:
        """For each place, that many scored rollouts. The engine must be awake."""
        rollouts = self._begin(problems, prompts, size)
        self._play(rollouts, problems)
        groups = {place: [rollouts[place, number] for number in range(size)] for place in problems}
        asked = [
            Group(
                place,
                problems[place]._replace(messages=group[0].prompt),
                [each.messages for each in group],
                [each.ids[each.prompt_tokens :] for each in group],
            )
            for place, group in groups.items()
        ]
        for group, scores in zip(groups.values(), self.code.call("score", asked, step, total_steps), strict=True):
            for number, rollout in enumerate(group):
                rollout.rewards = {name: values[number] for name, values in scores.rewards.items()}
                for name, model in self.reward_models.items():
                    rollout.rewards[name] = model([*rollout.prompt, *rollout.messages])
                rollout.logged = scores.metrics
                rollout.extras = {name: each[number] for name, each in scores.extras.items() if number < len(each)}
        return groups
