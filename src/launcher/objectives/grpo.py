"""Group relative policy optimisation: online RL with each prompt's own rollouts as the baseline.

For a sampled token with the ratio r = policy / sampler and the advantage A of its rollout, the loss is
-min(r·A, clip(r)·A). `rl/sources/groups.py` samples the rollouts, and works out each one's advantage and weight.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from launcher.errors import Refusal
from launcher.objectives.base import Objective, Sampling
from launcher.objectives.sft import Kl
from launcher.settings import Count, Expects, Index, Positive, Section, Text

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.data.examples import Example
    from launcher.objectives.base import Collate
    from launcher.tasks.causal_lm.model import LanguageModel

MATCHING_REWARDS = ("exact", "pattern")
_LARGEST_LOG_RATIO = 20.0  # so that one token that the sampler all but ruled out cannot make the loss infinite

Weight = Annotated[float, Field(allow_inf_nan=False), Expects("a number")]


class Rl(Section):
    """The `rl.*` keys."""

    reward: tuple[Text, ...] = ()
    """Each is `exact`, `pattern`, `file.py:function` or a reward model. [Online RL](rl.md#rewards) explains them."""
    reward_weights: tuple[Weight, ...] = ()
    """One for each of `rl.reward`. By default 1 each."""
    pattern: Text | None = None
    """A regular expression. The reward `pattern` is 1 if its last match equals the expected answer's."""
    group_size: Annotated[int, Field(ge=2, le=1024), Expects("a whole number from 2 to 1,024")] = 8
    """Rollouts of each prompt."""
    max_tokens: Annotated[int, Field(ge=1, le=2**20), Expects("a whole number from 1 to 1,048,576")] = 256
    """Most tokens after the prompt, with whatever tools return. `data.max_length` limits the prompt."""
    temperature: Annotated[float, Field(ge=0.01, le=100), Expects("a number from 0.01 to 100")] = 1.0
    """Of the sampling. The trainer's probabilities are taken at it too."""
    system_prompt: Text | None = None
    """For the rows that have none."""
    loss: Literal["dapo", "grpo", "dr_grpo", "gspo"] = "dapo"
    """`dapo` is a mean over the step's tokens. [Online RL](rl.md#the-loss) defines the others."""
    scale_advantages: Literal["auto"] | bool = "auto"
    """Divide by the standard deviation of the group's rewards. `auto`: except under `dr_grpo`."""
    clip: Positive = 0.2
    """A ratio further than this from 1, in the direction of its advantage, gives no gradient."""
    clip_high: Positive | None = None
    """The same above 1. By default `rl.clip`."""
    updates: Annotated[int, Field(ge=1, le=100), Expects("a whole number from 1 to 100")] = 1
    """Optimizer updates in each step, on the same rollouts."""
    resample: Index = 0
    """How often a step may draw other prompts for the groups whose rewards are all equal."""
    tools: tuple[Text, ...] = ()
    """Python functions that the model may call, each as `file.py:function`."""
    environment: Text | None = None
    """`file.py:Class`, of which each rollout gets one. It may have tools, reply to each turn, and give a reward."""
    max_turns: Count = 8
    """Most turns of the model's in a rollout."""
    eval_samples: Annotated[int, Field(ge=1, le=1024), Expects("a whole number from 1 to 1,024")] = 1
    """Rollouts of each held-out prompt."""
    engine: Literal["auto", "builtin", "vllm"] = "auto"
    """What samples. `auto`: vLLM on GPUs where `hardware.vllm` is set, and otherwise transformers."""
    timeout_seconds: Positive = 300.0
    """How long one call of a reward, a tool or an environment may take before the run stops."""
    max_logprob_gap: Literal["auto"] | Positive = "auto"
    """The run stops if `logprob_gap` passes this. `auto`: 0.01 where nothing is rounded below fp32, and else 0.1."""


def check_sampling(objective: Objective) -> None:
    """What no objective that samples can serve."""
    spec = objective.spec
    if spec.train.global_batch_tokens:
        raise Refusal(
            "train.global_batch_tokens cannot fill a step, since a rollout's length is known only once it is sampled.",
            "Use train.global_batch_size, which counts prompts.",
        )
    if key := "model.dropout" if spec.model.dropout else "lora.dropout" if spec.lora.dropout else None:
        raise Refusal(f"with {key}, the trainer's probabilities would not be the sampler's.", f"Unset it: ~{key}")
    if spec.data.train_on == "all":
        raise Refusal("data.train_on=all would train tokens that were not sampled.", "Unset it: ~data.train_on")


def sampled_logprobs(examples: list[Example]) -> Tensor:
    """(targets,): the sampler's own. NaN for a token that it did not sample, as in the planner's examples."""
    import numpy as np
    import torch

    def of(example: Example) -> np.ndarray:
        targets = sum(int(sequence.loss_mask.sum()) for sequence in example.sequences)
        return np.asarray(example.fields.get("sampled_logprobs", np.full(targets, np.nan)), dtype=np.float32)

    return torch.tensor(np.concatenate([of(example) for example in examples]))


class Grpo(Objective):
    """Raises the rollouts that earned more than the others of their prompt, and lowers the rest."""

    sections: ClassVar = {"rl": Rl, "kl": Kl}
    path_keys: ClassVar = ("rl.reward", "rl.tools", "rl.environment")
    row_format = "prompts"
    is_judged_by_reward = True

    @property
    def settings(self) -> Rl:
        found: Rl = self.spec.get("rl")
        return found

    @property
    def needs_reference(self) -> bool:
        return bool(self.spec.get("kl.beta"))

    @property
    def sampling(self) -> Sampling:
        rl = self.settings
        return Sampling("groups", rl.max_tokens, rl.group_size, updates=rl.updates)

    def default_learning_rate(self, method: str) -> float:
        """RL's gradients are noisy, so its rates are far below SFT's. Adapters still need ten times the full one."""
        return 1e-6 if method == "full" else 1e-5

    def describe(self) -> str:
        rl, beta = self.settings, self.spec.get("kl.beta")
        told = f"GRPO ({rl.loss}), {rl.group_size} rollouts of up to {rl.max_tokens:,} tokens for each prompt"
        return told + (f", KL penalty {beta:g}" if beta else "")

    def check(self) -> None:
        rl = self.settings
        check_sampling(self)
        if not rl.reward and not rl.environment:
            raise Refusal(
                "nothing says what a good rollout is.",
                "Set rl.reward to exact, pattern, file.py:function or a reward model.",
            )
        if rl.reward_weights and len(rl.reward_weights) != len(rl.reward):
            raise Refusal(f"rl.reward has {len(rl.reward)} entries, and rl.reward_weights {len(rl.reward_weights)}.")
        if ("pattern" in rl.reward) != bool(rl.pattern):
            raise Refusal("rl.pattern and rl.reward=pattern go together.", "Give both, or neither.")
        for entry in rl.reward:
            is_function, is_model = ":" in entry, "/" in entry and not entry.endswith(".py")
            if not (entry in MATCHING_REWARDS or is_function or is_model):
                raise Refusal(f"rl.reward takes exact, pattern, file.py:function or a reward model, and got {entry!r}.")
        for entry in filter(None, (*rl.tools, rl.environment)):
            if ":" not in entry:
                raise Refusal(f"rl.tools and rl.environment take file.py:NAME or module:NAME, and got {entry!r}.")
        if self.spec.eval.score or self.spec.eval.pattern:
            raise Refusal("eval.score would have no effect: `launch eval` reports rl.reward.", "Unset it: ~eval.score")

    def collate(self, examples: list[Example], collate: Collate) -> Batch:
        import torch

        def of_each_rollout(name: str) -> Tensor:
            values = (example.fields.get(name, [0.0] * len(example.sequences)) for example in examples)
            return torch.tensor([value for own in values for value in own], dtype=torch.float32)

        batch = super().collate(examples, collate)
        counts = torch.tensor(batch["target_counts"])
        batch["advantages"] = of_each_rollout("advantages").repeat_interleave(counts)
        batch["token_weights"] = of_each_rollout("weights").repeat_interleave(counts)
        batch["sampled_logprobs"] = sampled_logprobs(examples)
        return batch

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        import torch

        rl, beta = self.settings, self.spec.get("kl.beta")
        losses = model.token_losses(batch, with_reference=bool(beta), temperature=rl.temperature)
        logprobs, sampled = -losses.policy, batch["sampled_logprobs"]
        sampled = torch.where(sampled.isnan(), logprobs.detach(), sampled)
        log_ratios = (logprobs - sampled).clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
        ratios = token_ratios = log_ratios.exp()
        if rl.loss == "gspo":  # each token takes the geometric mean of its rollout's ratios
            by_rollout = log_ratios.split(batch["target_counts"])
            ratios = torch.cat([each.mean().exp().expand_as(each) for each in by_rollout])

        gains = ratios * batch["advantages"]
        clipped_gains = ratios.clamp(1 - rl.clip, 1 + (rl.clip_high or rl.clip)) * batch["advantages"]
        token_losses = -torch.minimum(gains, clipped_gains)
        sums = {"logprob_gap": (logprobs - sampled).abs().sum(), "clipped": (clipped_gains < gains).sum()}
        if losses.reference is not None:
            # With d = log(reference / policy), e^d - d - 1 estimates the KL divergence. The ratio makes its gradient
            # an estimate of that divergence's too.
            apart = (losses.policy - losses.reference).clamp(max=_LARGEST_LOG_RATIO)
            divergences = (apart.exp() - apart - 1) * token_ratios
            token_losses, sums["kl"] = token_losses + beta * divergences, divergences.sum()
        return {"loss": (token_losses * batch["token_weights"]).sum(), **sums}
