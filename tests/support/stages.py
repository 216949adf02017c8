"""A recipe with three stages for the tiny Llama. Its reward fails in step 2 while a file `fail` lies beside it."""

import json

from launcher.check import reference

_REWARD = """
from pathlib import Path

def length(completions, trainer_state, **columns):
    if trainer_state.global_step and Path(__file__).with_name("fail").exists():
        raise RuntimeError("not now")
    return [sum(map(ord, each)) % 7 for each in completions]
"""


def write_recipe(folder, world):
    (folder / "marks.py").write_text(_REWARD)
    rl = {"reward": [f"{folder}/marks.py:length"], "max_tokens": 4, "group_size": 3}
    recipe = {
        "model": {"name": str(world.model)},
        "data": {"path": str(world.folder / "train.jsonl"), "max_length": 128},
        "lora": {"r": 4, "alpha": 8},
        "eval": {"size": 0},
        "train": {"global_batch_size": 4, "steps": 2, "lr": reference.LR},
        "stages": [{"train.steps": 3}, {"objective": "grpo", "rl": rl}, {"objective": "dpo", "method": "full"}],
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe, indent=2))
    return folder / "recipe.yaml"
