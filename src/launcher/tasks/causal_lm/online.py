"""The built-in task where the model generates what it trains on."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch

from launcher.data.corpus import Corpus
from launcher.data.step_sources.base import Selection, StepSource, Worker
from launcher.errors import Refusal
from launcher.models import hub
from launcher.models.config import read_config
from launcher.models.loading.load import empty_model
from launcher.models.loading.prequantized import dequantised
from launcher.models.loading.stored import Source, mapped_tensors, sources_for
from launcher.models.tokenizer import load_tokenizer
from launcher.rewards.client import UserCode, tool_schemas
from launcher.rewards.messages import Group, Problem, Said
from launcher.rl.rollouts import RewardModel
from launcher.rl.sources import sampled_source
from launcher.rl.turns import Turns
from launcher.rl.weights import Weights
from launcher.spec.schema import Spec
from launcher.tasks.causal_lm import reward_model
from launcher.tasks.causal_lm.task import CausalLM

_ROWS_TRIED = 3
_MADE_UP_ANSWERS = ("I do not know.", "")  # a model may say nothing at all


class OnlineLM(CausalLM):
    """It gives a source in `rl/sources/` what that needs of the model and the data."""

    def step_source(self, examples: Selection, spec: Spec) -> StepSource:
        assert self.objective.sampling
        return sampled_source(self.objective.sampling.source)(examples, spec, self.mixture(), self)

    def turns(self) -> Turns:
        return Turns(self.spec, load_tokenizer(self.spec.model), tool_schemas(self.spec))

    def weights(self, worker: Worker) -> Weights:
        from launcher.tasks.causal_lm.build import build_language_model, mapped_loader

        strategy, load = worker.strategy, mapped_loader(self.spec, self.dtype)
        copy = build_language_model(self.spec, load, self.corpus.vocabulary, False, False, False, policy_only=True)
        live: Any = strategy.root.model
        fuses_lora = "LoRA" in live.fusions and live.fusions["LoRA"].on
        return Weights(
            copy.policy, live.policy, strategy.whole, strategy.group.device.torch, fuses_lora, self._in_files
        )

    def _in_files(self) -> list[Source]:
        model = self.spec.model
        folder = hub.snapshot(model.name or "", model.revision, weights=True)
        config = read_config(folder, model.trust_remote_code)
        stored = dequantised(mapped_tensors(folder), config, self.dtype)
        return sources_for(stored, empty_model(config, model.trust_remote_code))

    def reward_models(self, worker: Worker) -> dict[str, RewardModel]:
        device: torch.device = worker.strategy.group.device.torch
        specs = reward_model.reward_specs(self.spec)
        return {name: reward_model.load(each, device, self.dtype) for name, each in specs.items()}

    def where(self, examples: Selection, place: int) -> str:
        return str(examples.pool[int(examples.indices[place])].origin)


def _check_columns(needed: dict[str, str], spec: Spec, examples: Sequence[Any]) -> None:
    for column, function in needed.items():
        if not any(column in each.fields["columns"] for each in examples):
            raise Refusal(
                f"{function} takes an argument {column!r}, and no row has such a field.",
                f"Rows have: {', '.join(examples[0].fields['columns']) or 'only their prompt'}.",
                "A reward is f(prompts, completions, **columns), and returns a number for each completion.",
            )
    matching = [each for each in ("exact", "pattern") if each in spec.get("rl.reward")]
    if matching and all(each.fields["expected"] is None for each in examples):
        raise Refusal(f"rl.reward={matching[0]} needs an expected answer in the rows.", "Set data.response_field.")


def try_rewards(spec: Spec, corpus: Corpus) -> None:
    """Before any weights load: each reward, and any environment, on made-up answers to a few rows."""
    turns = Turns(spec, load_tokenizer(spec.model), tool_schemas(spec))
    if turns.tools:
        turns.following([{"name": "tool", "arguments": {}}], [{"role": "tool", "name": "tool", "content": "1"}])
    with closing(UserCode(spec)) as code:
        _check_columns(code.call("needed_columns"), spec, corpus.train)
        count, groups = min(_ROWS_TRIED, len(corpus.train)), []
        for place, index in enumerate(number * len(corpus.train) // count for number in range(count)):
            problem = Problem.of(corpus.train[index].fields, str(corpus.train[index].origin))
            answers = [problem.expected or "1", *_MADE_UP_ANSWERS]
            ids = [turns.encoder.tokeniser.text(each) + turns.stop_ids[:1] for each in answers]
            groups.append(Group(place, problem, [[{"role": "assistant", "content": each}] for each in answers], ids))
        try:
            if spec.get("rl.environment"):
                said = [
                    Said((group.place, number), group.problem, 1, chat[0]["content"], [])
                    for group in groups
                    for number, chat in enumerate(group.completions)
                ]
                code.call("begin", [(each.episode, each.problem) for each in said])
                code.call("reply", said)
            code.call("score", groups, 0, 1)
        except Refusal as refusal:
            tried = "It was tried before the run, on the row's own answer, on a wrong one and on an empty one."
            raise Refusal(refusal.problem, tried, *refusal.details) from None
