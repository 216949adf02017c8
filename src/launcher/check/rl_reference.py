"""GRPO and distillation in plain PyTorch, on the rollouts that a run logged. It shares no code with the launcher."""

import json
import statistics
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from launcher.check import reference

GROUP, TOKENS = 4, 9
SETTINGS = [*reference.SETTINGS, f"rl.max_tokens={TOKENS}", "memory.micro_batch_tokens=64"]
GRPO = ["objective=grpo", f"rl.group_size={GROUP}", "rl.reward=launcher.check.rl_reward:high_tokens"]


def logged_steps(run: Path) -> list[list[dict[str, Any]]]:
    lines = map(json.loads, (run / "rollouts.jsonl").read_text(encoding="utf-8").split("\n")[:-1])
    return [list(step) for _, step in groupby(lines, key=lambda line: line["step"])]


def completion_logits(model: Any, prompt: list[int], completion: list[int]) -> Tensor:
    logits: Tensor = model(input_ids=torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits


def replay(folder: Path, run: Path, lora: dict[str, Any] | None = None) -> reference.Curve:
    """The policy gradient of each step's rollouts, each run alone with its whole prompt."""
    tokenizer, model, steps = AutoTokenizer.from_pretrained(folder), reference.load(folder, lora), logged_steps(run)

    def loss(index: int) -> Tensor:
        terms = []
        for start in range(0, len(steps[index]), GROUP):
            group = steps[index][start : start + GROUP]
            rewards = [line["reward"] for line in group]
            for line in group:
                advantage = (line["reward"] - statistics.fmean(rewards)) / (statistics.stdev(rewards) + 1e-4)
                logits = completion_logits(model, tokenizer(line["prompt"] + "\n")["input_ids"], line["ids"])
                logprobs = logits.log_softmax(-1)[range(len(logits)), line["ids"]]
                terms.append(-advantage * (logprobs - logprobs.detach()).exp())
        return torch.cat(terms).mean()

    return reference.train(model, loss)
