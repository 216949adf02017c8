"""Axolotl's GRPO configs, whose own keys lie under `trl:` and `vllm:`."""

import math
import re
from typing import Any

from launcher.errors import Refusal
from launcher.importer.translation import KERNELS, Translation

ENGINE = "The plan derives the sampler and its memory. For vLLM, set hardware.vllm"
DERIVED = {
    r"vllm|trl\.(use_vllm|vllm_(mode|server_\w+|enable_sleep_mode|lora_sync))": ENGINE,
    r"trl\.(use_liger_loss|reward_num_workers)": KERNELS,
    r"trl\.(log_completions|num_completions_to_print)": "Rollouts are in rollouts.jsonl and `launch report`",
}
HARMLESS: dict[str, Any] = {
    "trl.top_p": (1, 1.0),
    "trl.top_k": (0, -1),
    "trl.repetition_penalty": (1, 1.0),
    "trl.use_bias_correction_kl": (True,),
    "trl.skip_zero_advantage_batches": (True, False),
    "trl.multi_objective_aggregation": ("sum_then_normalize",),
}
ADVICE = dict.fromkeys(("trl.top_p", "trl.top_k", "trl.min_p"), "It would bias each ratio, so all tokens can be drawn")
ADVICE["trl.rollout_func"] = "See rl.tools and rl.environment"
_NUMBERS = {"beta": "kl.beta", "temperature": "rl.temperature", "epsilon": "rl.clip", "epsilon_high": "rl.clip_high"}
_INTERVALS = ("train.warmup", "eval.every", "checkpoint.every")
_COUNTS = {"max_completion_length": "rl.max_tokens", "num_generations": "rl.group_size", "num_iterations": "rl.updates"}


def _reward(found: Translation, name: str) -> str:
    """`module.function`, or a reward model's folder or id."""
    module, _, function = name.rpartition(".")
    if folder := found.beside(name):
        return str(folder)
    if "/" in name or not module:
        return name
    return f"{found.beside(module.replace('.', '/') + '.py') or module}:{function}"


def _loss(found: Translation) -> None:
    kind, level = found.take("trl.loss_type", "dapo", str), found.take("trl.importance_sampling_level", "token", str)
    if level == "sequence" and kind != "grpo":
        found.lack("trl.loss_type", kind, "With a ratio for each sequence, the recipe weighs each rollout alike")
    elif kind not in ("dapo", "grpo", "dr_grpo"):
        found.lack("trl.loss_type", kind, "The recipe takes a mean over the step's tokens")
    loss = "gspo" if level == "sequence" else kind if kind in ("grpo", "dr_grpo") else None
    found.set("rl.loss", loss)
    scales = found.take("trl.scale_rewards", True, bool)
    found.set("rl.scale_advantages", scales if scales == (loss == "dr_grpo") else None)


def carry_settings(found: Translation) -> None:
    found.left |= {f"trl.{name}": value for name, value in found.take("trl", {}, dict).items() if value is not None}
    found.set("objective", "grpo")
    if not (rewards := found.take("trl.reward_funcs", [], list)):
        raise Refusal(f"{found.path} has rl: grpo, and no trl.reward_funcs.")
    found.set("rl.reward", [_reward(found, str(name)) for name in rewards])
    found.carry({"trl.reward_weights": "rl.reward_weights"}, list)
    found.carry({f"trl.{theirs}": ours for theirs, ours in _NUMBERS.items()}, float)
    found.carry({f"trl.{theirs}": ours for theirs, ours in _COUNTS.items()}, int)
    found.carry({"trl.chat_template_kwargs": "model.template_args"}, dict)
    if "rl.max_tokens" not in found.recipe:
        found.lack("trl.max_completion_length", None, "The plan needs a limit, so rl.max_tokens has its default")
    _loss(found)


def count_prompts(found: Translation) -> None:
    """Its batch counts rollouts and its steps updates. Ours count prompts, and sets of rollouts."""
    recipe = found.recipe
    rollouts, size = recipe["train.global_batch_size"], recipe.get("rl.group_size", 8)
    if (sampled := found.take("trl.generation_batch_size", rollouts, int)) != rollouts:
        found.lack("trl.generation_batch_size", sampled, "The recipe samples anew for each step")
    if rollouts % size:
        found.lack("trl.num_generations", size, f"It does not divide the {rollouts} rollouts of a step. See --devices")
    found.set("train.global_batch_size", math.ceil(rollouts / size))
    found.notes.append(f"Those are rollouts, of {recipe['train.global_batch_size']} prompts with {size} each.")
    if (updates := recipe.get("rl.updates", 1)) > 1:
        found.notes.append(f"A step of the recipe is {updates} of Axolotl's, and has one learning rate.")
        if "train.steps" in recipe:
            recipe["train.steps"] = math.ceil(recipe["train.steps"] / updates)
        for key in _INTERVALS:
            if counted := re.fullmatch(r"(\d+)steps", str(recipe.get(key))):
                recipe[key] = f"{math.ceil(int(counted[1]) / updates)}steps"
