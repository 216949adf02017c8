"""`python -m benchmarks.rl_trl FOLDER TASK SEED STEPS SETTINGS_JSON RESULT`: one task in TRL, on a CPU."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import rl_tasks
from benchmarks.common import read_lines
from benchmarks.rl import TASKS


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.time())


def main(folder: str, name: str, seed: str, steps: str, changes: str, result: str) -> None:
    task, clock = TASKS[name], Clock()
    settings = {
        **{"use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": torch.float32}, "seed": int(seed)},
        **{"learning_rate": task.lr, "lr_scheduler_type": "constant", "max_steps": int(steps), "num_generations": 8},
        **{"per_device_train_batch_size": 8 * task.prompts, "max_completion_length": task.tokens},
        **{"gradient_checkpointing": False, "save_strategy": "no", "report_to": [], "logging_steps": 1},
    }
    trainer = GRPOTrainer(
        task.model(Path(folder)),
        reward_funcs=getattr(rl_tasks, task.reward),
        args=GRPOConfig(f"{folder}/trl", **settings | json.loads(changes)),
        train_dataset=Dataset.from_list(read_lines(Path(folder, f"{name}.jsonl"))),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if task.method == "lora" else None,
        callbacks=[clock],
    )
    trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    lines = [{"reward": reward, "time": at} for reward, at in zip(rewards, clock.times, strict=True)]
    Path(result).write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
