"""The object in the user's process. It holds the rewards, the tools, and each running rollout's environment."""

import copy
import inspect
import json
import math
import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from launcher.rewards import matching
from launcher.rewards.calling import Call, Caller, Fault, accepted, load, required_names
from launcher.rewards.messages import Chat, Episode, Group, Problem, Said, Scores

_LIFE_CYCLE = ("reset", "step", "get_reward")
_GIVEN = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "environments"}


def _numbers(what: str, values: Any, count: int) -> list[float | None]:
    if isinstance(values, str | dict) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise Fault(f"{what} returned a {type(values).__name__}, and not a list with a number for each rollout.")
    if len(values) != count:
        raise Fault(f"{what} returned {len(values)} values for {count} rollouts.")
    numbers = []
    for value in values:
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise Fault(f"{what} returned {repr(value)[:40]}. It must give a finite number, or None for no verdict.")
        numbers.append(None if value is None else float(value))
    return numbers


def _as_text(result: Any) -> str:
    return json.dumps(result, ensure_ascii=False, default=str) if isinstance(result, dict | list) else str(result)


class Host:
    """`client.py` calls `load` once, and for each set of rollouts `begin`, `reply` after each turn, and `score`."""

    def __init__(self, say_doing: Callable[[str], None], items: object) -> None:
        self.say_doing = say_doing
        self.environments: dict[Episode, Any] = {}

    def load(self, rewards: dict[str, str], keys: dict[str, Any]) -> None:
        """`rewards` has each one's entry by its name, and `keys` are the `rl.*` keys."""
        self.say_doing("loading the rewards and tools")
        self.caller = Caller(self.say_doing, keys["timeout_seconds"])
        self.rewards = {name: load(entry) for name, entry in rewards.items() if ":" in entry}
        self.matches: dict[str, Callable[[str, str], float]] = {}
        for name, entry in rewards.items():
            if entry == "exact":
                self.matches[name] = matching.exact
            elif entry == "pattern":
                try:
                    self.matches[name] = partial(matching.by_pattern, re.compile(keys["pattern"]))
                except re.error as error:
                    raise Fault(f"rl.pattern is not a regular expression: {error}.") from None
        self.tools = {tool.__name__: tool for tool in map(load, keys["tools"])}
        self.kind = load(keys["environment"]) if keys["environment"] else None
        if not rewards and not hasattr(self.kind, "get_reward"):
            raise Fault(f"nothing says what a good rollout is: {keys['environment']} has no get_reward. Set rl.reward.")

    def _tools_of(self, environment: Any) -> dict[str, Any]:
        methods = inspect.getmembers(self.kind, inspect.isfunction) if self.kind else []
        public = [name for name, _ in methods if not name.startswith("_") and name not in _LIFE_CYCLE]
        return self.tools | {name: getattr(environment, name) for name in public}

    def tool_schemas(self) -> list[dict[str, Any]]:
        (environment,) = self.caller.run([Call("making the environment", (), self.kind or (lambda: None))])
        tools, schemas = self._tools_of(environment), []
        for name, tool in tools.items():
            from transformers.utils.chat_template_utils import get_json_schema

            try:
                schemas.append(get_json_schema(tool))
            except Exception as error:  # it has several of its own
                raise Fault(f"the tool {name} needs type hints, and a docstring with `Args:`: {error}") from None
        return schemas

    def needed_columns(self) -> dict[str, str]:
        """From each to a function that cannot do without it."""
        functions = self.rewards | ({"reset": partial(self.kind.reset, None)} if hasattr(self.kind, "reset") else {})  # type: ignore[union-attr]
        needed = {column: name for name, function in functions.items() for column in required_names(function)}
        return {column: name for column, name in needed.items() if column not in {*_GIVEN, "prompt"}}

    def _reset(self, episode: Episode, problem: Problem) -> Any:
        assert self.kind
        self.environments[episode] = environment = self.kind()
        if not hasattr(environment, "reset"):
            return None
        offered = copy.deepcopy(problem.columns | {"prompt": problem.messages})
        return environment.reset(**accepted(environment.reset, offered, missing=None))

    def begin(self, episodes: list[tuple[Episode, Problem]]) -> list[str]:
        """Gives each a new environment. Returns what that adds to the prompt. A group's all start from one seed."""
        self.environments.clear()
        calls = [
            Call(f"the environment's reset, on {problem.where},", problem.seed, partial(self._reset, episode, problem))
            for episode, problem in episodes
        ]
        return ["" if each is None else str(each) for each in self.caller.run(calls)]

    def _tool_call(self, said: Said, number: int) -> Call:
        tools, call = self._tools_of(self.environments.get(said.episode)), said.calls[number]

        def run() -> Any:
            if call["name"] not in tools:
                raise LookupError(f"there is no tool {call['name']}")
            return tools[call["name"]](**call["arguments"])

        # A wrong call is the model's to learn from, so it is told the error.
        seed, what = (*said.problem.seed, said.turn, number), f"the tool {call['name'][:40]}, on {said.problem.where},"
        return Call(what, seed, run, on_error=lambda error: error)

    def reply(self, turns: list[Said]) -> list[Chat]:
        """For each, the messages that follow it. With none, its rollout has ended."""
        replies: list[Chat] = [[] for _ in turns]
        # A turn's calls run in their order, as one may count on another. Those of different rollouts run together.
        for number in range(max(len(said.calls) for said in turns)):
            calling = [index for index, said in enumerate(turns) if number < len(said.calls)]
            results = self.caller.run([self._tool_call(turns[index], number) for index in calling])
            for index, result in zip(calling, results, strict=True):
                failed = isinstance(result, Exception)
                content = _as_text({"error": str(result)} if failed else result)
                name = turns[index].calls[number]["name"]
                replies[index].append({"role": "tool", "name": name, "content": content, "failed": failed})
        talking = [index for index, said in enumerate(turns) if not said.calls and hasattr(self.kind, "step")]
        steps = [
            Call(
                f"the environment's step, on {said.problem.where},",
                (*said.problem.seed, said.turn),
                partial(self.environments[said.episode].step, said.text),
            )
            for said in (turns[index] for index in talking)
        ]
        for index, result in zip(talking, self.caller.run(steps), strict=True):
            replies[index] += [] if result is None else [{"role": "user", "content": str(result)}]
        return replies

    def _arguments(self, group: Group, scores: Scores, state: Any) -> dict[str, Any]:
        """TRL's."""
        problem, count = group.problem, len(group.completions)
        prompt, completions = problem.messages, list[Any](group.completions)
        if problem.as_text and not (self.tools or self.kind):
            prompt, completions = problem.messages[-1]["content"], [each[0]["content"] for each in completions]
        columns = {name: [value] * count for name, value in problem.columns.items()}
        texts = {"prompts": [prompt] * count, "completions": completions, "completion_ids": group.completion_ids}
        arguments = copy.deepcopy(columns | texts)  # one reward may change what it is given
        if self.kind:
            arguments["environments"] = [self.environments[group.place, number] for number in range(count)]
        return arguments | {
            "trainer_state": state,
            "log_metric": lambda name, value: scores.metrics.update({str(name): float(value)}),
            "log_extra": lambda name, values: scores.extras.update(json.loads(_as_text({name: list(values)}))),
        }

    def _matched(self, name: str, group: Group) -> list[float | None]:
        expected = group.problem.expected
        answers = [[each for each in chat if each["role"] == "assistant"][-1]["content"] for chat in group.completions]
        return [None if expected is None else self.matches[name](answer, expected) for answer in answers]

    def score(self, groups: list[Group], step: int, total_steps: int) -> list[Scores]:
        """Each function gets one group at a time, so what it returns cannot depend on how ranks share a step."""
        state = SimpleNamespace(global_step=max(step - 1, 0), max_steps=total_steps)
        found, calls, wanted = [Scores({}, {}, {}) for _ in groups], [], []
        for group, scores in zip(groups, found, strict=True):
            count, runs = len(group.completions), {name: partial(self._matched, name, group) for name in self.matches}
            for name, function in self.rewards.items():
                offered = self._arguments(group, scores, state)
                runs[name] = partial(function, **accepted(function, offered, missing=[None] * count))
            for name, run in runs.items():
                calls.append(Call(f"the reward {name}, on {group.problem.where},", group.problem.seed, run))
                wanted.append((scores, name, count))
        for call, (scores, name, count), values in zip(calls, wanted, self.caller.run(calls), strict=True):
            scores.rewards[name] = _numbers(call.what, values, count)
        for group, scores in zip(groups, found, strict=True) if hasattr(self.kind, "get_reward") else ():
            what = f"the environment's get_reward, on {group.problem.where},"
            own = [self.environments[group.place, number] for number in range(len(group.completions))]
            values = self.caller.run([Call(what, group.problem.seed, each.get_reward) for each in own])
            scores.rewards["environment"] = _numbers(what, values, len(own))
        return found
